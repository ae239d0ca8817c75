"""One cache of a scheduler: from the addresses in its rows to the slots of a pool."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from stepcheck_kernels.arrays import send
from stepcheck_reference.torch.layout import CacheLayout
from stepcheck_reference.torch.pool import Pool
from stepcheck_reference.torch.rows import Rows
from stepcheck_reference.torch.tables import Entries, Tables
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Row


@frozen(eq=False)
class Addresses:
    """Where a batch reads and writes one cache, in its pool's numbering."""

    tables: Tables
    write_slots: np.ndarray
    """`[tokens]`"""


class PagedCache:
    def __init__(self, layout: CacheLayout, pool: Pool, lines: int, max_length: int) -> None:
        self.layout, self.pool = layout, pool
        self.moves = 0
        """How often its tensors have been replaced by larger ones."""
        self._lines = lines
        self._max_length = min(max_length, layout.num_blocks * layout.block_size)
        self._tables: dict[int, Tables] = {}

    def translate(self, rows: Rows, lines: list[int], given: Sequence[Row]) -> Addresses:
        """Bring the rows' lines up to date. `given` has each row's addresses in this cache."""
        blocks = [each.blocks for each in given]
        if by_slot := None in blocks:
            tables, entries = self._tables_of(1), list(map(self._slots, rows.records, given))
        else:
            tables, entries = self._tables_of(self.layout.block_size), cast(list[Entries], blocks)
        span, size = self.layout.span, tables.block_size
        firsts = np.maximum(rows.starts - span + 1, 0) // size if span else 0 * rows.starts
        ends = -(-rows.ends // size)
        for number in np.flatnonzero(np.array(list(map(len, entries))) < ends).tolist():
            kind = "slots" if by_slot else "blocks"
            _require(rows.records[number], len(entries[number]), ends[number], kind)
        self.moves += tables.make_room(max(lines, default=0) + 1, ends.max(initial=0))
        tables.update(lines, entries, firsts.tolist(), ends.tolist())

        write_slots = tables.slots(np.array(lines, np.int64)[rows.owners], rows.positions)
        for number, each in enumerate(given):
            if each.write_slots is not None:
                write_slots[rows.owners == number] = self._write_slots(rows.records[number], each)
        self.moves += self.pool.make_room()
        return Addresses(tables, write_slots)

    def contexts(self, tables: Tables, lines: np.ndarray, lengths: np.ndarray) -> Tensor:
        """The first tokens of some lines, on the device. Each repeats its last to fill its row."""
        device, size = tables.on_device.device, tables.block_size
        own_lines, own_lengths = send(np.stack([lines, lengths]), device)[:, :, None]
        positions = torch.arange(int(lengths.max()), device=device).minimum(own_lengths - 1)
        slots = tables.on_device[own_lines, positions // size] * size + positions % size
        return self.pool.tokens.flatten()[slots]

    def _tables_of(self, block_size: int) -> Tables:
        if block_size not in self._tables:
            width = -(-self._max_length // block_size)
            translate = partial(_translate, self.pool, self.layout.block_size, block_size == 1)
            device = self.pool.kv.device
            self._tables[block_size] = Tables(self._lines, width, block_size, translate, device)
        return self._tables[block_size]

    def _slots(self, row: Row, given: Row) -> Entries:
        if given.blocks is not None:
            size = self.layout.block_size
            return tuple(
                None if block is None else block * size + offset
                for block in given.blocks
                for offset in range(size)
            )
        if given.slots is None:
            raise AdapterError(
                f"the row of request {row.request_id!r} has neither blocks nor slots; "
                "a real model can only serve an engine that shows its addresses"
            )
        return given.slots

    def _write_slots(self, row: Row, given: Row) -> list[int]:
        slots = given.write_slots or ()
        _require(row, len(slots), len(row.tokens), "write slots")
        return self.pool.slots(slots[: len(row.tokens)], self.layout.block_size)


def _translate(pool: Pool, block_size: int, by_slot: bool, entries: Entries) -> list[int]:
    if None in entries:
        raise ValueError("a row has no address for a position that it reads")
    translate = pool.slots if by_slot else pool.blocks
    return translate(cast(tuple[int, ...], entries), block_size)


def _require(row: Row, given: int, needed: int, what: str) -> None:
    if given < needed:
        raise ValueError(f"the row of request {row.request_id!r} has {given} {what} of {needed}")
