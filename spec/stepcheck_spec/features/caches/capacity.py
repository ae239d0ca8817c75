"""`cache-capacity`, for several caches."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain
from typing import ClassVar, NoReturn

from attrs import define, field

from stepcheck_spec.cache_records import State
from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, TrackedRequest
from stepcheck_spec.features.caches.addresses import CachesRule, Known, Place, View
from stepcheck_spec.rules.base import Limit, count


@define(eq=False)
class CachesCapacity(CachesRule):
    """With `caches`"""

    id = "cache-capacity"
    replaces = True
    clauses: ClassVar = {
        "address": (
            "A row has one entry of the right kind for each cache, and no addresses of its own. It "
            "has an address for every position that it reads or writes, scratch included, and a "
            "state to read unless it starts at 0. It saves no state outside itself."
        ),
        "pool": "The blocks from 0 up that a rank's rows touch in a pool number at most its size.",
        "free-blocks": "That holds for each pool.",
    }

    _touched: defaultdict[tuple[int, int], set[int]] = field(factory=lambda: defaultdict(set))
    """By rank and pool."""
    _known: defaultdict[tuple[TrackedRequest, int], Known] = field(
        factory=lambda: defaultdict(Known)
    )

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.rows:
            row, views, states = checked.row, [*self.views(checked)], [*self.states(checked)]
            caches = len(self.run.config.caches)
            if not len(views) + len(states) == len(row.caches) == caches:
                self._refuse(
                    checked, f"needs a Table or State for each of {count(caches, 'cache')}"
                )
            if (row.blocks, row.slots, row.write_slots) != (None, None, None):
                self._refuse(checked, "gives addresses of its own beside `caches`")
            for view in views:
                self._check_table(view)
            for at, state in states:
                self._check_state(checked, at, state)
        if ran.rows and not self.exercised:
            requests = self.run.ranks[ran.batch.rank].open.values()
            demand = sum(tracked.full_blocks for tracked in requests if tracked.fits)
            self.exercised = len(requests) > 1 and demand > self.run.config.num_blocks

    def on_answer(self, ran: CheckedBatch) -> None:
        for view in chain.from_iterable(map(self.views, ran.rows)):
            if view.table.scratch:
                sampled = len(ran.results[view.checked.index].tokens)
                positions = view.scratch(sampled, self.run.config)
                self._touch_places(view, ((each, view.place(each)) for each in positions))

    def on_step(self, step: CheckedStep) -> None:
        for home, counts in self.pools.free(step.record).items():
            size = self.pools.sizes[home]
            if len(counts) != self.run.config.ranks or not all(0 <= n <= size for n in counts):
                name = self.pools.name(home)
                message = f"{name} has {list(counts)} blocks free, of {size}."
                rank = next((at for at, free in enumerate(counts) if not 0 <= free <= size), None)
                self.fail("free-blocks", message, limit=Limit("num_blocks", rank, home))

    def on_forget(self, tracked: TrackedRequest) -> None:
        for at in range(len(self.run.config.caches)):
            self._known.pop((tracked, at), None)

    def _check_table(self, view: View) -> None:
        checked, table = view.checked, view.table
        if table.blocks is not None and table.slots is not None:
            self._refuse(checked, f"gives both blocks and slots in {self.cache_name(view.at)}")
        if table.write_slots is not None and len(table.write_slots) != len(checked.row.tokens):
            slots = count(len(table.write_slots), "write slot")
            self._refuse(checked, f"has {slots} in {self.cache_name(view.at)}")
        spans = self._known[checked.tracked, view.at].unseen(view)
        positions = chain(*spans, range(checked.row.start, view.reads.stop))
        self._touch_places(view, chain(((at, view.place(at)) for at in positions), view.writes()))

    def _check_state(self, checked: CheckedRow, at: int, state: State) -> None:
        start, where = checked.row.start, f"in {self.cache_name(at)}"
        if start and state.read is None:
            self._refuse(checked, f"starts at position {start}, with no state to read {where}")
        for length, _ in state.writes:
            if not start < length <= checked.end:
                self._refuse(checked, f"saves the state after {count(length, 'token')} {where}")
        read = [] if state.read is None else [state.read]
        self._touch(checked, at, [*read, *(block for _, block in state.writes)])

    def _touch_places(self, view: View, places: Iterable[tuple[int, Place | None]]) -> None:
        blocks = set()
        for position, place in places:
            if place is None:
                where = f"position {position} in {self.cache_name(view.at)}"
                self._refuse(view.checked, f"has no address for {where}")
            blocks.add(place[0])
        self._touch(view.checked, view.at, blocks)

    def _touch(self, checked: CheckedRow, at: int, blocks: Iterable[int]) -> None:
        tracked, home = checked.tracked, self.pools.homes[at]
        touched, size = self._touched[tracked.request.rank, home], self.pools.sizes[home]
        touched.update(block for block in blocks if block >= 0)
        if len(touched) > size:
            self.fail(
                "pool",
                f"with the row of request {tracked.id}, rank {tracked.request.rank} has touched "
                f"{len(touched)} blocks of {self.pools.name(home)}, which has {size}.",
                tracked.id,
                ranks=[tracked.request.rank],
                limit=Limit("num_blocks", tracked.request.rank, home),
            )

    def _refuse(self, checked: CheckedRow, problem: str) -> NoReturn:
        name = checked.tracked.id
        self.fail("address", f"the row of request {name} {problem}.", name)
