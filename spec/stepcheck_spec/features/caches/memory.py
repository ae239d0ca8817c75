"""The shadow memory of one rank with several caches, which share one space of block ids.

A row reads its whole window, but only three things can have changed since its previous row: the
positions that are new to the window, the entries of its table, and slots that someone has
overwritten. A block tells its readers of the last, so a decode costs the same at any context.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from attrs import define, field

from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.features.caches.addresses import Known, Place, View

_CROWD = 256


class Cell(NamedTuple):
    """What a slot holds. A state is the one cell of its block."""

    value: int | None
    """A digest, or None for junk."""
    position: int
    cache: int
    writer: TrackedRequest
    step: int


@define(eq=False)
class _Reader(Known):
    overwritten: set[int] = field(factory=set)
    is_gone: bool = False


@define(eq=False)
class _Block:
    cells: dict[int, Cell] = field(factory=dict)
    cache: int | None = None
    """The one that wrote it last."""
    readers: set[_Reader] = field(factory=set)

    def replace(self, cells: dict[int, Cell], cache: int | None) -> None:
        for reader in self.readers:
            reader.overwritten.update(cell.position for cell in self.cells.values())
        self.cells, self.cache, self.readers = cells, cache, set()


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[int, _Block] = {}
        self._readers: dict[TrackedRequest, dict[int, _Reader]] = {}

    def copy(self, source: int, destination: int) -> None:
        old = self._block(source)
        self._block(destination).replace(dict(old.cells), old.cache)

    def write(self, place: Place, cell: Cell) -> None:
        block, offset = self._block(place[0]), place[1]
        if block.cache != cell.cache:
            block.replace({}, cell.cache)
        old = block.cells.get(offset)
        if old and old.value != cell.value:
            for reader in block.readers:
                reader.overwritten.add(old.position)
        block.cells[offset] = cell

    def look(self, place: Place, cache: int) -> Cell | None:
        """What is there or, if another cache has written the block since, a cell of that one."""
        block = self._block(place[0])
        if block.cache != cache:
            return next(iter(block.cells.values()), None)
        return block.cells.get(place[1])

    def read(self, view: View, end: int) -> Iterator[tuple[int, Place, Cell | None]]:
        """Those of a row's positions before `end` that may not hold what they did."""
        readers = self._readers.setdefault(view.checked.tracked, {})
        reader = readers.get(view.at) or readers.setdefault(view.at, _Reader())
        first, start = view.reads.start, view.checked.row.start
        spans = reader.unseen(view)
        reader.span = range(first, min(end, reader.span.stop))
        again = sorted(position for position in reader.overwritten if first <= position < start)
        reader.overwritten.clear()
        for position in chain(again, *reversed(spans), range(start, end)):
            if place := view.place(position):
                self._watch(self._block(place[0]), reader)
                yield position, place, self.look(place, view.at)

    def forget(self, tracked: TrackedRequest) -> None:
        for reader in self._readers.pop(tracked, {}).values():
            reader.is_gone, reader.entries = True, ()

    def _block(self, id: int) -> _Block:
        return self._blocks.get(id) or self._blocks.setdefault(id, _Block())

    def _watch(self, block: _Block, reader: _Reader) -> None:
        if reader not in block.readers:
            block.readers.add(reader)
            if not len(block.readers) % _CROWD:  # A system prompt's block is never replaced.
                block.readers = {each for each in block.readers if not each.is_gone}
