"""The shadow KV memory of one rank.

A row reads every position before its end, but the answer for a position can differ from last time
only if its table entry or its block has changed. So a block tells its readers when something that
they read is overwritten, and they read only that part again.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attrs import define, field

from stepcheck_spec.facts import Work


class Writer(NamedTuple):
    """The row that wrote a slot."""

    request_id: str
    step: int
    batch: int


class Misread(NamedTuple):
    """A position whose slot holds something else, or nothing if there is no writer."""

    position: int
    slot: int
    writer: Writer | None


class Clash(NamedTuple):
    """A slot to which one batch wrote two different values."""

    slot: int
    first: Writer


@define(eq=False)
class Reader:
    """How much of one request's KV has been found right, and under which table."""

    table: tuple[int, ...] = ()
    width: int = 0
    verified: int = 0
    stale: set[int] = field(factory=set)
    """Entries of the table whose block has changed since."""


@define(eq=False)
class Block:
    values: list[int | None]
    writers: list[Writer | None]
    last_batch: int = -1
    readers: set[tuple[Reader, int]] = field(factory=set)
    read: int = 0
    """No reader has looked at this offset or beyond, so appending there disturbs nobody."""

    def disturb(self) -> None:
        for reader, entry in self.readers:
            reader.stale.add(entry)
        self.readers.clear()
        self.read = 0


class Memory(dict[int, Block]):
    """Blocks by id. Ids are opaque, so a block exists from the moment that it is named."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._readers: dict[str, Reader] = {}

    def __missing__(self, block_id: int) -> Block:
        block = self[block_id] = Block([None] * self.block_size, [None] * self.block_size)
        return block

    def copy_block(self, source: int, destination: int) -> None:
        block = self[destination]
        block.disturb()
        block.values, block.writers = self[source].values[:], self[source].writers[:]

    def write(self, work: Work, values: list[int], writer: Writer) -> Clash | None:
        """Store a row's KV, through its write slots if it has them, or else through its table."""
        row = work.row
        if row.write_slots is not None:
            runs = _runs(row.write_slots, 1, 0, len(values))
        else:
            runs = _runs(work.table or (), work.width, row.start, work.end)
        clash = None
        done = 0
        for _, slot, count in runs:
            clash = self._store(slot, values[done : done + count], writer) or clash
            done += count
        return clash

    def read(self, work: Work, values: list[int]) -> Misread | None:
        """Find the first position that does not hold what the row needs there."""
        table, width, start = work.table or (), work.width, work.row.start
        reader = self._readers.get(work.life.id)
        if reader is None or reader.width != width:
            reader = self._readers[work.life.id] = Reader(table, width)
        verified = min(reader.verified, start)
        if work.kept < len(reader.table):
            pairs = enumerate(zip(table, reader.table, strict=False))
            reader.stale.update(entry for entry, (new, old) in pairs if new != old)
        spans = [(at * width, min((at + 1) * width, verified)) for at in sorted(reader.stale)]
        reader.stale.clear()
        reader.table, reader.verified = table, work.own_end
        for first, end in (*spans, (verified, start)):
            if first < end and (
                wrong := self._compare(reader, first, end, work.life.history.digests, 0)
            ):
                return wrong
        return self._compare(reader, start, work.end, values, start)

    def _store(self, slot: int, values: list[int], writer: Writer) -> Clash | None:
        block_id, first = divmod(slot, self.block_size)
        block, end = self[block_id], first + len(values)
        clash = None
        if block.last_batch == writer.batch:
            for offset, value in enumerate(values, first):
                earlier = block.writers[offset]
                if earlier and earlier.batch == writer.batch and block.values[offset] != value:
                    clash = clash or Clash(slot + offset - first, earlier)
        if first < block.read and block.values[first:end] != values:
            block.disturb()
        block.values[first:end] = values
        block.writers[first:end] = [writer] * len(values)
        block.last_batch = writer.batch
        return clash

    def _compare(
        self, reader: Reader, position: int, end: int, expected: list[int], base: int
    ) -> Misread | None:
        """Compare positions with `expected`, whose first item is for position `base`."""
        for entry, slot, count in _runs(reader.table, reader.width, position, end):
            block_id, first = divmod(slot, self.block_size)
            block = self[block_id]
            found = block.values[first : first + count]
            wanted = expected[position - base : position - base + count]
            if found != wanted:
                at = next(at for at in range(count) if found[at] != wanted[at])
                return Misread(position + at, slot + at, block.writers[first + at])
            block.readers.add((reader, entry))
            block.read = max(block.read, first + count)
            position += count
        return None


def _runs(
    table: Sequence[int], width: int, position: int, end: int
) -> Iterator[tuple[int, int, int]]:
    """Split positions into runs of adjacent slots: the table entry, the first slot, the count."""
    while position < end:
        entry, offset = divmod(position, width)
        count = min(width - offset, end - position)
        yield entry, table[entry] * width + offset, count
        position += count
