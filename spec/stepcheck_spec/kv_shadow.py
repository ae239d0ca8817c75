"""The shadow KV memory of one rank.

A row reads every position before its end, but the answer for a position can differ from last time
only if its table entry or its block has changed. So a block tells its readers when something that
they read is overwritten, and they read again from there. To write through a table counts as
reading, so a decode costs one store, however long its context.
"""

from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from attrs import define, field

from stepcheck_spec.digests import Digests
from stepcheck_spec.facts import CheckedRow

_CROWD = 256


class Writer(NamedTuple):
    """The row that wrote a slot."""

    request_id: str
    namespace: str | None
    step: int


class Misread(NamedTuple):
    """A position whose slot holds something else, or nothing if there is no writer."""

    checked: CheckedRow
    position: int
    slot: int
    writer: Writer | None


class Clash(NamedTuple):
    """A slot to which one batch wrote two different values."""

    checked: CheckedRow
    slot: int
    first: Writer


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
    """The block of the position before `verified`, if that was written through a block table."""


Stamp: TypeAlias = tuple[Reader, int, int]
"""Who wrote a slot, in which step and in which batch."""


@define(eq=False)
class Block:
    values: Digests
    stamps: list[Stamp | None]
    """One for each slot, or one for all."""
    readers: dict[Reader, int]
    """Each with the first position that it found here."""
    latest: int = 0
    """The last batch that wrote to it."""
    read: int = 0
    """No reader has looked at this offset or beyond, so appending there disturbs nobody."""

    def stamp(self, offset: int) -> Stamp | None:
        return self.stamps[offset % len(self.stamps)]

    def writer(self, offset: int) -> Writer | None:
        stamp = self.stamp(offset)
        return stamp and Writer(stamp[0].request_id, stamp[0].namespace, stamp[1])

    def store(self, first: int, values: Digests, stamp: Stamp) -> None:
        end, size = first + len(values), len(self.values)
        if first < self.read and self.values[first:end] != values:
            self.disturb()
        if len(self.stamps) < size:
            self.stamps = self.stamps * size
        self.values[first:end], self.stamps[first:end] = values, [stamp] * len(values)
        self.latest = stamp[2]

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

    __slots__ = ("_batch", "_readers", "_step", "block_size")

    def __init__(self, block_size: int) -> None:
        self.block_size = block_size
        self._readers: dict[str, Reader] = {}
        self._step = self._batch = 0

    def __missing__(self, block_id: int) -> Block:
        block = self[block_id] = Block(array("Q", bytes(8 * self.block_size)), [None], {})
        return block

    def begin_batch(self, step: int) -> None:
        self._step, self._batch = step, self._batch + 1

    def copy_block(self, source: int, destination: int) -> None:
        old, new = self[source], self[destination]
        new.disturb()
        new.values, new.stamps = old.values[:], old.stamps[:]

    def write(self, rows: Sequence[CheckedRow]) -> Clash | None:
        """Store each row's KV, through its write slots if it has them, or else its table."""
        step, batch, size = self._step, self._batch, self.block_size
        for checked in rows:
            tracked, start = checked.tracked, checked.row.start
            reader = self._readers.get(tracked.id)
            block, offset = reader and reader.tail, start % size
            if (  # A short cut, for a token that goes where the row before left off.
                checked.steady
                and reader
                and block
                and start == reader.verified
                and 0 < offset == block.read
                and block.latest != batch
            ):
                block.values[offset] = tracked.history.digests[start]
                block.stamps[offset] = reader, step, batch
                block.latest, block.read, reader.verified = batch, offset + 1, start + 1
            elif clash := self._write_runs(self._prepare(reader, checked), checked):
                return clash
        return None

    def read(self, rows: Sequence[CheckedRow]) -> Misread | None:
        """Once they are written, find the first position that does not hold what its row needs."""
        for checked in rows:
            reader = self._readers[checked.tracked.id]
            if (reader.unread or reader.verified < checked.end) and (
                wrong := self._read(reader, checked)
            ):
                return wrong
            reader.verified = checked.own_end
        return None

    def forget(self, request_id: str) -> None:
        if reader := self._readers.pop(request_id, None):
            reader.table, reader.tail = (), None

    def _prepare(self, reader: Reader | None, checked: CheckedRow) -> Reader:
        """Note what the row will have to read."""
        row, tracked, table, width = (
            checked.row,
            checked.tracked,
            checked.table or (),
            checked.width,
        )
        if reader is None or reader.width != width:
            reader = self._readers[tracked.id] = Reader(
                tracked.id, tracked.request.namespace, width
            )
        verified = min(reader.verified, row.start)
        if checked.kept < len(reader.table):
            pairs = enumerate(zip(table[: -(-verified // width)], reader.table, strict=False))
            changed = (entry * width for entry, (new, old) in pairs if new != old)
            reader.unread = [(first, min(first + width, verified)) for first in changed]
        in_place = verified == row.start and row.write_slots is None
        reader.table, reader.verified = table, checked.end if in_place else verified
        appends = row.blocks and row.write_slots is None
        reader.tail = self[table[(checked.own_end - 1) // width]] if appends else None
        return reader

    def _write_runs(self, reader: Reader, checked: CheckedRow) -> Clash | None:
        row, size, stamp = checked.row, self.block_size, (reader, self._step, self._batch)
        values, in_place = checked.tracked.history.digests_of(row), row.write_slots is None
        if row.write_slots is None:
            runs = _runs(reader.table, checked.width, row.start, checked.end)
        else:
            runs = _runs(row.write_slots, 1, 0, len(values))
        whole: list[Stamp | None] = [stamp]
        done = 0
        for slot, count in runs:
            block, part = self[slot // size], values[done : done + count]
            if block.latest == self._batch and (clash := self._clash(checked, slot, part)):
                return clash
            if count == size > 1 and block.values != part:  # A short cut, for most of a prompt.
                block.disturb()
                block.values, block.stamps, block.latest = part, whole, self._batch
                block.readers[reader], block.read = row.start + done, size
            else:
                block.store(slot % size, part, stamp)
                if in_place:
                    block.watch(reader, row.start + done, slot % size + count)
            done += count
        return None

    def _clash(self, checked: CheckedRow, slot: int, values: Digests) -> Clash | None:
        block, first = self[slot // self.block_size], slot % self.block_size
        for offset, value in enumerate(values, first):
            stamp, writer = block.stamp(offset), block.writer(offset)
            if stamp and writer and stamp[2] == self._batch and block.values[offset] != value:
                return Clash(checked, slot + offset - first, writer)
        return None

    def _read(self, reader: Reader, checked: CheckedRow) -> Misread | None:
        history, start = checked.tracked.history, checked.row.start
        verified, unread, reader.unread = min(reader.verified, start), reader.unread, []
        reader.table = checked.table or ()
        for first, end in (*(span for span in unread if span[0] < verified), (verified, start)):
            if wrong := self._compare(reader, checked, first, history.digests[first:end]):
                return wrong
        return self._compare(reader, checked, start, history.digests_of(checked.row))

    def _compare(
        self, reader: Reader, checked: CheckedRow, start: int, expected: Digests
    ) -> Misread | None:
        size, done = self.block_size, 0
        for slot, count in _runs(reader.table, reader.width, start, start + len(expected)):
            block, first = self[slot // size], slot % size
            found, wanted = block.values[first : first + count], expected[done : done + count]
            if found != wanted:
                at = next(at for at in range(count) if found[at] != wanted[at])
                return Misread(checked, start + done + at, slot + at, block.writer(first + at))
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
