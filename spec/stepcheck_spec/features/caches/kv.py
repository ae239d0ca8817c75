"""`kv-integrity` for several caches, and the promise about what a drafter reads."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from typing import ClassVar, NoReturn

from attrs import define, field

from stepcheck_spec import digests
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedRow, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.features.caches.addresses import CachesRule, Place, View
from stepcheck_spec.features.caches.memory import Cell, Memory
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.rules.base import NamedBlock, count


@define(eq=False)
class _Shadowed(CachesRule):
    _memories: defaultdict[int, Memory] = field(factory=lambda: defaultdict(Memory))

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset) and action.voided:
            self._memories.clear()

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._memories[tracked.request.rank].forget(tracked)

    def _begin(self, ran: CheckedBatch) -> tuple[Memory, list[View]]:
        memory = self._memories[ran.batch.rank]
        for source, destination in ran.batch.copies:
            memory.copy(source, destination)
        return memory, [*chain.from_iterable(map(self.views, ran.rows))]

    def _cell(self, value: int | None, position: int, at: int, checked: CheckedRow) -> Cell:
        return Cell(value, position, at, checked.tracked, self.run.step)

    def _where(self, at: int, place: Place) -> str:
        return f"block {place[0]} of {self.cache_name(at)}"

    def _fail_for_reading(
        self, clause: str, message: str, reader: TrackedRequest, place: Place, cell: Cell
    ) -> NoReturn:
        self.fail(
            clause,
            message,
            reader.id,
            cell.writer.id,
            moments=[(reader.id, self.run.step), (cell.writer.id, cell.step)],
            blocks=[NamedBlock(reader.request.rank, place[0])],
        )

    def _what(self, at: int, position: int) -> str:
        if self.run.config.caches[at].kind is CacheKind.STATE:
            return f"the state after {count(position + 1, 'token')}"
        return f"position {position}"


@define(eq=False)
class CachesIntegrity(_Shadowed):
    """With `caches`"""

    id = "kv-integrity"
    replaces = True
    clauses: ClassVar = {
        "unwritten": "It covers exactly the positions, and the state, that a row reads in each.",
        "foreign": "So does this. A block that another cache has written since is foreign.",
        "clash": (
            "Nor does a batch let two caches use one block, or change a state that another row "
            "starts from."
        ),
    }

    def on_batch(self, ran: CheckedBatch) -> None:
        memory, views = self._begin(ran)
        self.exercised |= any(checked.row.start for checked in ran.rows)
        starts = [*self._read_states(memory, ran)]
        for view in views:
            if view.table.reads_first:
                self._read(memory, view)
        first_writes = self._write(memory, self._writes(ran, views))
        for tracked, place, read in starts:
            cell = first_writes.get(place[0], read)
            if cell.cache != read.cache or (
                cell.writer is not tracked and cell.value != read.value
            ):
                deed = f"started from and overwrote {self._where(read.cache, place)}"
                self._clash(tracked, cell.writer, place, deed)
        for view in views:
            if not view.table.reads_first:
                self._read(memory, view)

    def on_answer(self, ran: CheckedBatch) -> None:
        memory = self._memories[ran.batch.rank]
        for view in chain.from_iterable(map(self.views, ran.rows)):
            sampled = len(ran.results[view.checked.index].tokens)
            for position in view.scratch(sampled, self.run.config):
                if place := view.place(position):
                    memory.write(place, self._cell(None, position, view.at, view.checked))

    def _read_states(
        self, memory: Memory, ran: CheckedBatch
    ) -> Iterator[tuple[TrackedRequest, Place, Cell]]:
        for checked in ran.rows:
            for at, state in self.states(checked):
                if state.read is not None:
                    place, last = (state.read, 0), checked.row.start - 1
                    wanted = checked.tracked.history.digest_before(checked.row.start)
                    cell = memory.look(place, at)
                    if cell is None or (cell.value, cell.cache) != (wanted, at):
                        self._misread(checked, at, last, place, cell)
                    yield checked.tracked, place, cell

    def _writes(self, ran: CheckedBatch, views: list[View]) -> Iterator[tuple[Place, Cell]]:
        values = {each: each.tracked.history.digests_of(each.row) for each in ran.rows}
        for view in views:
            checked = view.checked
            for position, place in view.writes():
                if place:
                    value = values[checked][position - checked.row.start]
                    yield place, self._cell(value, position, view.at, checked)
        for checked in ran.rows:
            for at, state in self.states(checked):
                for length, block in state.writes:
                    if checked.row.start < length <= checked.end:
                        value = values[checked][length - 1 - checked.row.start]
                        yield (block, 0), self._cell(value, length - 1, at, checked)

    def _write(self, memory: Memory, writes: Iterator[tuple[Place, Cell]]) -> dict[int, Cell]:
        """Returns the first write to each block."""
        slots: dict[Place, Cell] = {}
        blocks: dict[int, Cell] = {}
        for place, cell in writes:
            if (other := blocks.setdefault(place[0], cell)).cache != cell.cache:
                deed = f"used block {place[0]} for two caches"
                self._clash(other.writer, cell.writer, place, deed)
            if (other := slots.setdefault(place, cell)).value != cell.value:
                deed = f"wrote different values to {self._where(cell.cache, place)}"
                self._clash(other.writer, cell.writer, place, deed)
            memory.write(place, cell)
        return blocks

    def _read(self, memory: Memory, view: View) -> None:
        checked, history = view.checked, view.checked.tracked.history
        start, own = checked.row.start, history.digests_of(checked.row)
        for position, place, cell in memory.read(view, view.reads.stop):
            wanted = history.digests[position] if position < start else own[position - start]
            if cell is None or cell.value != wanted or cell.cache != view.at:
                self._misread(checked, view.at, position, place, cell)

    def _misread(
        self, checked: CheckedRow, at: int, position: int, place: Place, cell: Cell | None
    ) -> NoReturn:
        name = checked.tracked.id
        read = f"request {name} read {self._what(at, position)} from {self._where(at, place)}"
        if cell is None:
            block = NamedBlock(checked.tracked.request.rank, place[0])
            self.fail("unwritten", f"{read}, which nothing has written.", name, blocks=[block])
        holds = f"what {cell.writer.id} wrote at step {cell.step}"
        if cell.cache != at:
            holds += f" in {self.cache_name(cell.cache)}"
        elif cell.value is None:
            holds = f"junk that the drafter of {cell.writer.id} left at step {cell.step}"
        elif cell.position != position:
            holds += f" as {self._what(at, cell.position)}"
        else:
            holds += " for another prefix"
        self._fail_for_reading(
            "foreign", f"{read}, which holds {holds}.", checked.tracked, place, cell
        )

    def _clash(
        self, one: TrackedRequest, other: TrackedRequest, place: Place, deed: str
    ) -> NoReturn:
        who = f"request {one.id}" if one is other else f"requests {one.id} and {other.id}"
        self.fail(
            "clash",
            f"{who} {deed} in one batch.",
            one.id,
            other.id,
            blocks=[NamedBlock(one.request.rank, place[0])],
        )


@define(eq=False)
class DraftKv(_Shadowed):
    """A drafter reads the KV of its own tokens. A breach costs only accepted drafts."""

    id = "draft-kv"
    needs = Feature.DRAFTER_CACHE
    clauses: ClassVar = {
        "next-token": (
            "Every position before its start that a row reads in a cache with `lookahead` was "
            "written with the request's own next token."
        )
    }
    exercised_when = "a request started on a hit in a cache with `lookahead`"

    @classmethod
    def applies(cls, config: Config) -> bool:
        return any(cache.lookahead for cache in config.caches)

    def on_batch(self, ran: CheckedBatch) -> None:
        self.exercised |= any(each.row.start and not each.tracked.furthest for each in ran.rows)

    def on_answer(self, ran: CheckedBatch) -> None:
        """Here a position holds the digest of the next one. That is known only by now."""
        memory, views = self._begin(ran)
        views = [view for view in views if view.cache.lookahead]
        for view in views:
            if view.table.reads_first:
                self._read(memory, view)
        for view in views:
            self._write(memory, view, ran.results[view.checked.index].tokens)
        for view in views:
            if not view.table.reads_first:
                self._read(memory, view)

    def _write(self, memory: Memory, view: View, sampled: tuple[int, ...]) -> None:
        checked, history, end = view.checked, view.checked.tracked.history, view.checked.own_end
        following = sampled if view.table.next_token is None else (view.table.next_token,)
        values = history.digests[checked.row.start + 1 : end]
        if tuple(history.tokens[end : end + len(following)]) == following:
            values += history.digests[end : end + len(following)]
        else:
            values += digests.chain(history.digests[end - 1], end, following)
        for position, place in view.writes():
            index = position - checked.row.start
            if place:
                value = values[index] if index < len(values) else None
                memory.write(place, self._cell(value, position, view.at, checked))

    def _read(self, memory: Memory, view: View) -> None:
        tracked = view.checked.tracked
        for position, place, cell in memory.read(view, view.checked.row.start):
            if cell and cell.value != tracked.history.digests[position + 1]:
                self._fail_for_reading(
                    "next-token",
                    f"the drafter of request {tracked.id} read position {position} from "
                    f"{self._where(view.at, place)}, which {cell.writer.id} wrote at step "
                    f"{cell.step} with another token after it.",
                    tracked,
                    place,
                    cell,
                )
