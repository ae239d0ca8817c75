"""Which blocks a row writes, reads, or only has in its table."""

from collections.abc import Iterable, Iterator
from enum import StrEnum

from stepcheck_spec.cache_records import Cache, State, Table
from stepcheck_spec.records import Config, Row

_ONE_CACHE = Cache()


class Use(StrEnum):
    """From the weakest to the strongest."""

    LEFT = "last held"
    """It was in the latest row of a request that now has none, and may have been freed since."""
    HELD = "held"
    """It is in a row's table, and the row does not touch it."""
    READ = "read"
    """That a row reads back what it has just written through its table does not count."""
    WRITTEN = "written"


def blocks_by_cache(row: Row, config: Config, use: Use) -> Iterator[tuple[int, int]]:
    """Each is the place of a cache, and a block. A row holds all that it names."""
    caches, entries = config.caches, row.caches
    if not (caches and entries):
        caches = (_ONE_CACHE,)
        entries = (Table(blocks=row.blocks, slots=row.slots, write_slots=row.write_slots),)
    for at, (cache, entry) in enumerate(zip(caches, entries, strict=False)):
        if isinstance(entry, State):
            blocks = _in_a_state(entry, use)
        else:
            blocks = _in_a_table(row, cache, entry, cache.block_size or config.block_size, use)
        yield from ((at, block) for block in dict.fromkeys(blocks) if block is not None)


def blocks_needed(row: Row, config: Config) -> set[tuple[int, int]]:
    """Those that are surely its own. With several caches, an entry that is never read is free."""
    uses = (Use.READ, Use.WRITTEN) if config.caches else (Use.HELD,)
    return {pair for use in uses for pair in blocks_by_cache(row, config, use)}


def _in_a_state(state: State, use: Use) -> Iterable[int | None]:
    written = [block for _, block in state.writes]
    if use is Use.WRITTEN:
        return written
    return [state.read] if use is Use.READ else [state.read, *written]


def _in_a_table(row: Row, cache: Cache, table: Table, size: int, use: Use) -> Iterable[int | None]:
    def of_slots(slots: Iterable[int | None] | None) -> list[int | None]:
        return [slot // size for slot in slots or () if slot is not None]

    start, end = max(row.start, 0), max(row.start + len(row.tokens), 0)
    if use is Use.READ:
        reads_elsewhere = table.write_slots is not None and not table.reads_first
        start, end = cache.first_read(start), end if reads_elsewhere else start
    elif use is not Use.WRITTEN:
        return [*(table.blocks or ()), *of_slots(table.slots), *of_slots(table.write_slots)]
    elif table.write_slots is not None:
        return of_slots(table.write_slots)
    if table.blocks is None:
        return of_slots((table.slots or ())[start:end])
    return table.blocks[start // size : -(-end // size)] if start < end else ()
