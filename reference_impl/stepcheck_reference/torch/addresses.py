"""The forms in which a row may give its addresses, brought to the one that the kernels take.

The kernels write a row's KV, and then read it back with the rest. A ring buffer (`reads_first`)
cannot do that, since the write would destroy what the row has yet to read. So such a row writes to
*staging* slots, and those are copied to their places after the forward pass.
"""

from collections.abc import Sequence
from typing import TypeAlias

from stepcheck_reference.torch.tables import Entries
from stepcheck_spec.cache_records import Table
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Row

Addressed: TypeAlias = Row | Table
"""Both have `blocks`, `slots` and `write_slots`."""

FIRST_STAGING_SLOT = -(1 << 256)
"""Among the scheduler's slots, far from any that it would use."""


def tables_in(rows: Sequence[Row], place: int) -> list[Table]:
    tables = []
    for row in rows:
        if place >= len(row.caches) or not isinstance(table := row.caches[place], Table):
            raise ValueError(f"the row of request {row.request_id!r} has no table in cache {place}")
        tables.append(table)
    return tables


def stage_rings(rows: Sequence[Row], tables: list[Table], block_size: int) -> list[tuple[int, int]]:
    """Rewrite the tables that read first. Returns each staging slot with where it belongs."""
    copies, free = [], FIRST_STAGING_SLOT
    for number, (row, table) in enumerate(zip(rows, tables, strict=True)):
        if table.reads_first:
            slots, count = slots_of(row, table, block_size), len(row.tokens)
            homes = slots[row.start :] if table.write_slots is None else table.write_slots
            require(row, len(homes), count, "write slots")
            staging, free = range(free, free + count), free + count
            tables[number] = Table(slots=(*slots[: row.start], *staging))
            pairs = zip(staging, homes, strict=False)
            copies += [(slot, home) for slot, home in pairs if home is not None]
    return copies


def slots_of(row: Row, given: Addressed, block_size: int) -> Entries:
    if given.blocks is not None:
        return tuple(
            None if block is None else block * block_size + offset
            for block in given.blocks
            for offset in range(block_size)
        )
    if given.slots is None:
        raise AdapterError(
            f"the row of request {row.request_id!r} has neither blocks nor slots; "
            "a real model can only serve an engine that shows its addresses"
        )
    return given.slots


def require(row: Row, given: int, needed: int, what: str) -> None:
    if given < needed:
        raise ValueError(f"the row of request {row.request_id!r} has {given} {what} of {needed}")
