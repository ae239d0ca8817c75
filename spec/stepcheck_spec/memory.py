"""The shadow KV memory of one rank.

A row reads every position before its end, but the answer for a position can differ from last time
only if its table entry or its block has changed. So a block tells its readers when something that
they read is overwritten, and they read again from there. To write through a table counts as
reading, so a decode costs one store, however long its context.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from attrs import define, field

from stepcheck_spec.digests import Digests
from stepcheck_spec.facts import Work

_CROWD = 256


class Writer(NamedTuple):
    """The row that wrote a slot."""

    request_id: str
    namespace: str | None
    step: int


class Misread(NamedTuple):
    """A position whose slot holds something else, or nothing if there is no writer."""

    work: Work
    position: int
    slot: int
    writer: Writer | None


class Clash(NamedTuple):
    """A slot to which one batch wrote two different values."""

    work: Work
    slot: int
    first: Writer


@define(eq=False)
class Launch:
    """One batch. It is told from the others of its step by identity."""

    step: int


@define(eq=False)
class Reader:
    """How much of one request's KV has been found right, and under which table."""

    request_id: str
    namespace: str | None
    width: int
    table: tuple[int, ...] = ()
    """Empty once the request is forgotten."""
    verified: int = 0
    unread: list[tuple[int, int]] = field(factory=list)
    """Spans before `verified` that the row at hand has yet to read."""
    tail: "Block | None" = None
    """The block of the position before `verified`, if the table is one of blocks."""


@define(eq=False)
class Block:
    values: Digests
    authors: list[Reader | None]
    launches: list[Launch | None]
    readers: dict[Reader, int]
    """Each with the first position that it found here."""
    latest: Launch | None = None
    read: int = 0
    """No reader has looked at this offset or beyond, so appending there disturbs nobody."""

    def writer(self, offset: int) -> Writer | None:
        author, launch = self.authors[offset], self.launches[offset]
        return author and launch and Writer(author.request_id, author.namespace, launch.step)

    def disturb(self) -> None:
        for reader, position in self.readers.items():
            if position < reader.verified:
                reader.verified = position
        self.readers.clear()
        self.read = 0

    def watch(self, reader: Reader, position: int, end: int) -> None:
        if self.readers.setdefault(reader, position) > position:
            self.readers[reader] = position
        if end > self.read:
            self.read = end


class Memory(dict[int, Block]):
    """Blocks by id. Ids are opaque, so a block exists from the moment that it is named."""

    __slots__ = ("_launch", "_readers", "block_size")

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._readers: dict[str, Reader] = {}
        self._launch = Launch(0)

    def __missing__(self, block_id: int) -> Block:
        size = self.block_size
        block = Block(array("Q", bytes(8 * size)), [None] * size, [None] * size, {})
        self[block_id] = block
        return block

    def begin_batch(self, step: int) -> None:
        self._launch = Launch(step)

    def copy_block(self, source: int, destination: int) -> None:
        old, new = self[source], self[destination]
        new.disturb()
        new.values, new.authors, new.launches = old.values[:], old.authors[:], old.launches[:]

    def write(self, rows: Sequence[Work]) -> Clash | None:
        """Store each row's KV, through its write slots if it has them, or else its table."""
        launch, size = self._launch, self.block_size
        for work in rows:
            life, start = work.life, work.row.start
            reader = self._readers.get(life.id)
            block, offset = reader and reader.tail, start % size
            if (  # A short cut, for a token that goes where the row before left off.
                work.steady
                and reader
                and block
                and start == reader.verified
                and 0 < offset == block.read
                and block.latest is not launch
            ):
                block.values[offset], block.authors[offset] = life.history.digests[start], reader
                block.launches[offset] = block.latest = launch
                block.read, reader.verified = offset + 1, start + 1
            elif clash := self._write_runs(self._prepare(reader, work), work):
                return clash
        return None

    def read(self, rows: Sequence[Work]) -> Misread | None:
        """Once they are written, find the first position that does not hold what its row needs."""
        for work in rows:
            reader = self._readers[work.life.id]
            if (reader.unread or reader.verified < work.end) and (
                wrong := self._read(reader, work)
            ):
                return wrong
            reader.verified = work.own_end
        return None

    def forget(self, request_id: str) -> None:
        if reader := self._readers.pop(request_id, None):
            reader.table, reader.tail = (), None

    def _prepare(self, reader: Reader | None, work: Work) -> Reader:
        """Note what the row will have to read."""
        row, life, table, width = work.row, work.life, work.table or (), work.width
        if reader is None or reader.width != width:
            reader = self._readers[life.id] = Reader(life.id, life.request.namespace, width)
        verified = min(reader.verified, row.start)
        if work.kept < len(reader.table):
            pairs = enumerate(zip(table[: -(-verified // width)], reader.table, strict=False))
            changed = (entry * width for entry, (new, old) in pairs if new != old)
            reader.unread = [(first, min(first + width, verified)) for first in changed]
        in_place = verified == row.start and row.write_slots is None
        reader.table, reader.verified = table, work.end if in_place else verified
        reader.tail = self[table[(work.own_end - 1) // width]] if row.blocks else None
        return reader

    def _write_runs(self, reader: Reader, work: Work) -> Clash | None:
        row, size, launch = work.row, self.block_size, self._launch
        if row.write_slots is None:
            runs = _runs(reader.table, work.width, row.start, work.end)
        else:
            runs = _runs(row.write_slots, 1, 0, len(row.tokens))
        values, done = work.life.history.digests_of(row), 0
        for slot, count in runs:
            block, first, part = self[slot // size], slot % size, values[done : done + count]
            end = first + count
            if block.latest is launch and (clash := self._clash(work, slot, part)):
                return clash
            if first < block.read and block.values[first:end] != part:
                block.disturb()
            block.values[first:end] = part
            block.authors[first:end] = [reader] * count
            block.launches[first:end] = [launch] * count
            block.latest = launch
            if row.write_slots is None:
                block.watch(reader, row.start + done, end)
            done += count
        return None

    def _clash(self, work: Work, slot: int, values: Digests) -> Clash | None:
        block, first = self[slot // self.block_size], slot % self.block_size
        for offset, value in enumerate(values, first):
            if block.launches[offset] is self._launch and block.values[offset] != value:
                earlier = block.writer(offset)
                return earlier and Clash(work, slot + offset - first, earlier)
        return None

    def _read(self, reader: Reader, work: Work) -> Misread | None:
        history, start = work.life.history, work.row.start
        verified, unread, reader.unread = min(reader.verified, start), reader.unread, []
        reader.table = work.table or ()
        for first, end in (*(span for span in unread if span[0] < verified), (verified, start)):
            if wrong := self._compare(reader, work, first, history.digests[first:end]):
                return wrong
        return self._compare(reader, work, start, history.digests_of(work.row))

    def _compare(self, reader: Reader, work: Work, start: int, expected: Digests) -> Misread | None:
        size, done = self.block_size, 0
        for slot, count in _runs(reader.table, reader.width, start, start + len(expected)):
            block, first = self[slot // size], slot % size
            found, wanted = block.values[first : first + count], expected[done : done + count]
            if found != wanted:
                at = next(at for at in range(count) if found[at] != wanted[at])
                return Misread(work, start + done + at, slot + at, block.writer(first + at))
            block.watch(reader, start + done, first + count)
            if not len(block.readers) % _CROWD:  # A system prompt's block is never overwritten.
                block.readers = {each: at for each, at in block.readers.items() if each.table}
            done += count
        return None


def _runs(table: Sequence[int], width: int, position: int, end: int) -> Iterator[tuple[int, int]]:
    """Split positions into runs of adjacent slots: the first slot, and the count."""
    while position < end:
        offset = position % width
        count = width - offset if position - offset + width <= end else end - position
        yield table[position // width] * width + offset, count
        position += count
