"""The shadow KV memory of one rank.

A row reads every position before its end, but the answer for a position can differ from last time
only if its table entry or its block has changed. So a block tells its readers when something that
they read is overwritten, and they read only that part again. To write through a table counts as
reading, so a decode costs one store, however long its context.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attrs import define, field

from stepcheck_spec.digests import Digests
from stepcheck_spec.facts import Work


@define(eq=False)
class Writer:
    """The row that wrote a slot."""

    request_id: str
    namespace: str | None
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

    width: int
    table: tuple[int, ...] = ()
    verified: int = 0
    stale: set[int] = field(factory=set)
    """Entries of the table whose block has changed since."""


@define(eq=False)
class Block:
    values: Digests
    writers: list[Writer | None]
    readers: set[tuple[Reader, int]]
    """Each with the entry of its table that names this block."""
    last_batch: int = -1
    read: int = 0
    """No reader has looked at this offset or beyond, so appending there disturbs nobody."""

    def disturb(self) -> None:
        for reader, entry in self.readers:
            reader.stale.add(entry)
        self.readers.clear()
        self.read = 0

    def watch(self, reader: Reader, entry: int, end: int) -> None:
        self.readers.add((reader, entry))
        if end > self.read:
            self.read = end


class Memory(dict[int, Block]):
    """Blocks by id. Ids are opaque, so a block exists from the moment that it is named."""

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._readers: dict[str, Reader] = {}
        self._step = self._batch = 0

    def __missing__(self, block_id: int) -> Block:
        size = self.block_size
        block = self[block_id] = Block(array("Q", bytes(8 * size)), [None] * size, set())
        return block

    def begin_batch(self, step: int) -> None:
        self._step, self._batch = step, self._batch + 1

    def copy_block(self, source: int, destination: int) -> None:
        block = self[destination]
        block.disturb()
        block.values, block.writers = self[source].values[:], self[source].writers[:]

    def write(self, work: Work) -> Clash | None:
        """Store a row's KV, through its write slots if it has them, or else through its table."""
        row, life, table, width = work.row, work.life, work.table or (), work.width
        reader = self._readers.get(life.id)
        if reader is None or reader.width != width:
            reader = self._readers[life.id] = Reader(width)
        writer = Writer(life.id, life.request.namespace, self._step, self._batch)
        if row.write_slots is not None:
            runs = _runs(row.write_slots, 1, 0, len(row.tokens))
        else:
            if len(row.tokens) == 1:  # Most rows append one token, which is worth a short cut.
                entry, offset = divmod(row.start, width)
                block_id, offset = divmod(table[entry] * width + offset, self.block_size)
                block = self[block_id]
                if offset >= block.read and block.last_batch != self._batch:
                    block.values[offset] = life.history.digests[row.start]
                    block.writers[offset], block.last_batch = writer, self._batch
                    block.watch(reader, entry, offset + 1)
                    return None
            runs = _runs(table, width, row.start, work.end)
        values, clash, done = life.history.digests_of(row), None, 0
        for entry, slot, count in runs:
            block_id, first = divmod(slot, self.block_size)
            block, part = self[block_id], values[done : done + count]
            if block.last_batch == self._batch:
                clash = clash or self._clash(block, first, slot, part)
            self._store(block, first, part, writer)
            if row.write_slots is None:
                block.watch(reader, entry, first + count)
            done += count
        return clash

    def read(self, work: Work) -> Misread | None:
        """Find the first position that does not hold what the row needs there."""
        reader, row, table = self._readers[work.life.id], work.row, work.table or ()
        if work.kept < len(reader.table):
            pairs = enumerate(zip(table, reader.table, strict=False))
            reader.stale.update(entry for entry, (new, old) in pairs if new != old)
        verified, reader.verified, reader.table = reader.verified, work.own_end, table
        if reader.stale or verified < row.start or row.write_slots is not None:
            return self._read_again(reader, work, min(verified, row.start))
        return None

    def forget(self, request_id: str) -> None:
        """Stop watching for a request that will not read again."""
        if reader := self._readers.pop(request_id, None):
            for entry, address in enumerate(reader.table):
                if block := self.get(address * reader.width // self.block_size):
                    block.readers.discard((reader, entry))
            reader.table = ()

    def _clash(self, block: Block, first: int, slot: int, values: Digests) -> Clash | None:
        for offset, value in enumerate(values, first):
            earlier = block.writers[offset]
            if earlier and earlier.batch == self._batch and block.values[offset] != value:
                return Clash(slot + offset - first, earlier)
        return None

    def _store(self, block: Block, first: int, values: Digests, writer: Writer) -> None:
        end = first + len(values)
        if first < block.read and block.values[first:end] != values:
            block.disturb()
        block.values[first:end] = values
        block.writers[first:end] = [writer] * len(values)
        block.last_batch = self._batch

    def _read_again(self, reader: Reader, work: Work, verified: int) -> Misread | None:
        """The stale entries, then all from `verified` on."""
        history, start, width = work.life.history, work.row.start, work.width
        spans = [(at * width, min((at + 1) * width, verified)) for at in sorted(reader.stale)]
        reader.stale.clear()
        for first, end in (*spans, (verified, start)):
            if first < end and (wrong := self._compare(reader, first, history.digests[first:end])):
                return wrong
        return self._compare(reader, start, history.digests_of(work.row))

    def _compare(self, reader: Reader, start: int, expected: Digests) -> Misread | None:
        done = 0
        for entry, slot, count in _runs(reader.table, reader.width, start, start + len(expected)):
            block_id, first = divmod(slot, self.block_size)
            block = self[block_id]
            found, wanted = block.values[first : first + count], expected[done : done + count]
            if found != wanted:
                at = next(at for at in range(count) if found[at] != wanted[at])
                return Misread(start + done + at, slot + at, block.writers[first + at])
            block.watch(reader, entry, first + count)
            done += count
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
