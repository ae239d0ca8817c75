"""What the memories have in one step, as rows of boxes: blocks, and encodings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from attrs import frozen

from stepcheck.explain import words
from stepcheck.explain.blocks import Use, blocks_by_cache
from stepcheck.explain.marks import Marks
from stepcheck.explain.records import Lane, Run, StepView
from stepcheck_spec.records import Config, Row

_MOST_BOXES = 48
"""On a shelf, beside those that are marked."""
_MOST_USERS = 3
_NO_CACHE = -1
"""For a block of which the events do not say whose it is, in a run with several caches."""
_USES = list(Use)


@frozen
class Box:
    """A block, a range of blocks that are alike, or an encoding."""

    label: str
    lines: tuple[str, ...]
    use: Use = Use.HELD
    """The strongest."""
    marked: bool = False


@frozen
class Shelf:
    title: str
    boxes: list[Box]


class _Touch(NamedTuple):
    cache: int
    block: int
    user: str
    use: Use


_Uses = list[tuple[str, Use]]
"""Who does what with one block."""


@frozen
class Shelves:
    run: Run
    marks: Marks
    labels: Mapping[str, str]
    """Of the requests."""

    def of_rank(self, lane: Lane, each: StepView) -> list[Shelf]:
        touches = [*self._by_rows(lane), *self._by_transfers(lane.rank, each)]
        homes = {touch.block: touch.cache for touch in touches}
        for source, destination in lane.copies:
            if source >= 0:  # One from outside the pool mostly just zeroes a new block.
                cache = homes.get(destination, homes.get(source, self._any_cache))
                touches.append(_Touch(cache, source, "copying", Use.READ))
                touches.append(_Touch(cache, destination, "copying", Use.WRITTEN))
        if each.broken:
            touches += self._left_behind(lane, {touch.block for touch in touches})
        return [*self._shelves(lane.rank, touches, each), *self._encodings(lane, each)]

    def of_stores(self, each: StepView) -> list[Shelf]:
        """The memories that are no rank's."""
        transfers = [flight.transfer for flight in each.flights.values()]
        memories = [end for one in transfers for end in (one.source, one.destination)]
        memories += [block.memory for block in self.marks.blocks if each.broken]
        return [
            shelf
            for store in dict.fromkeys(memories)
            if isinstance(store, str)
            for shelf in self._shelves(store, list(self._by_transfers(store, each)), each)
        ]

    @property
    def _any_cache(self) -> int:
        return _NO_CACHE if self.run.config.caches else 0

    def _by_rows(self, lane: Lane) -> Iterator[_Touch]:
        for part in lane.parts.values():
            if part.previous and not part.loss:
                yield from self._by_row(part.previous, Use.LEFT)
            for span in part.spans:
                yield from self._by_row(span.row, Use.WRITTEN, Use.READ, Use.HELD)

    def _by_row(self, row: Row, *uses: Use) -> Iterator[_Touch]:
        user = self.labels.get(row.request_id) or words.name(row.request_id)
        touched: set[tuple[int, int]] = set()
        for use in uses:
            pairs = list(blocks_by_cache(row, self.run.config, use))
            if use is Use.HELD:
                pairs = [pair for pair in pairs if pair not in touched]
            touched.update(pairs)
            yield from (_Touch(cache, block, user, use) for cache, block in pairs)

    def _by_transfers(self, memory: int | str, each: StepView) -> Iterator[_Touch]:
        size = self.run.config.block_size
        for number, flight in each.flights.items():
            transfer = flight.transfer
            ends = (transfer.source, Use.READ), (transfer.destination, Use.WRITTEN)
            for side, (end, use) in enumerate(ends):
                if end == memory:
                    blocks = {pair[side] for pair in transfer.blocks}
                    blocks |= {pair[side] // size for pair in transfer.slots}
                    yield from (_Touch(0, block, f"transfer {number}", use) for block in blocks)

    def _left_behind(self, lane: Lane, present: set[int]) -> list[_Touch]:
        """Where the pool is at fault, it matters who had the blocks that nobody now names."""
        rows = (row for rank, row in self.run.last_rows if rank == lane.rank)
        last = {touch.block: touch for row in rows for touch in self._by_row(row, Use.LEFT)}
        is_the_pool = self.marks.has_a_pool_of(lane.rank)
        return [
            touch
            for block, touch in last.items()
            if block not in present and (is_the_pool or (lane.rank, block) in self.marks.blocks)
        ]

    def _shelves(self, memory: int | str, touches: list[_Touch], each: StepView) -> Iterator[Shelf]:
        marked = {block.id for block in self.marks.blocks if block.memory == memory}
        users: defaultdict[int, dict[int, _Uses]] = defaultdict(dict)
        for cache, block, user, use in touches:
            users[cache].setdefault(block, []).append((user, use))
        for block in marked - {touch.block for touch in touches} if each.broken else ():
            users[self._any_cache][block] = []
        for cache in sorted(users):
            yield Shelf(_title(memory, cache, self.run.config), _boxes(users[cache], marked))

    def _encodings(self, lane: Lane, each: StepView) -> Iterator[Shelf]:
        fates = dict.fromkeys(lane.encodings, ("held", Use.HELD))
        fates |= dict.fromkeys(lane.drops, ("dropped", Use.LEFT))
        fates |= dict.fromkeys(lane.encodes, ("encoded", Use.WRITTEN))
        if each.broken and any(request_id in lane.parts for request_id in self.marks.requests):
            fates = dict.fromkeys(self.marks.items, ("not encoded", Use.LEFT)) | fates
        boxes = [
            Box(words.name(item), (fate,), use, item in self.marks.items)
            for item, (fate, use) in fates.items()
        ]
        if boxes:
            yield Shelf("encodings", _within_bounds(boxes))


def _title(memory: int | str, cache: int, config: Config) -> str:
    if isinstance(memory, str):
        return f"blocks of {words.name(memory)}"
    if cache == _NO_CACHE or not config.caches:
        return "blocks"
    return f"cache {cache} ({config.caches[cache].kind})"


def _boxes(users: Mapping[int, _Uses], marked: set[int]) -> list[Box]:
    """On a crowded shelf, neighbours that are alike share a box, unless they are marked."""
    is_crowded = len(users) > _MOST_BOXES

    def likeness(pair: tuple[int, int]) -> tuple[int | None, int, _Uses]:
        place, block = pair
        alone = block if block in marked or not is_crowded else None
        return alone, block - place, users[block]

    boxes = []
    for (_, _, uses), stretch in groupby(enumerate(sorted(users)), likeness):
        blocks = [block for _, block in stretch]
        strongest = max((use for _, use in uses), key=_USES.index, default=Use.LEFT)
        label = words.steps(blocks[0], blocks[-1])
        boxes.append(Box(label, tuple(_lines(uses)), strongest, blocks[0] in marked))
    return _within_bounds(boxes)


def _lines(uses: _Uses) -> Iterator[str]:
    for use in reversed(Use):
        if users := list(dict.fromkeys(user for user, its in uses if its is use)):
            more = ", ..." * (len(users) > _MOST_USERS)
            yield f"{use} by {', '.join(users[:_MOST_USERS])}{more}"


def _within_bounds(boxes: list[Box]) -> list[Box]:
    kept = [box for place, box in enumerate(boxes) if box.marked or place < _MOST_BOXES]
    more = len(boxes) - len(kept)
    return kept + [Box("...", (f"{more} more",), Use.LEFT)] * (more > 0)
