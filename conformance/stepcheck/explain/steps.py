"""From a run's events to its steps. The events may be nonsense: that is what a failure is."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from attrs import evolve

from stepcheck.explain.blocks import Use, blocks_by_cache, blocks_needed
from stepcheck.explain.obstacles import obstacles
from stepcheck.explain.records import (
    BatchView,
    Fill,
    Flight,
    Lane,
    Part,
    Passage,
    Run,
    Span,
    State,
    StepView,
    pool_sizes,
)
from stepcheck.explain.request_state import RequestState
from stepcheck.features import catalogue as features
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Aborted, Action, Entered, Event, Notice, Ran, Stepped, Submitted
from stepcheck_spec.features.transfers.notices import TransferEnded, TransferStarted
from stepcheck_spec.pools import SHARED, Pools
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import (
    Batch,
    Config,
    Finish,
    Kind,
    Output,
    Reason,
    Request,
    Row,
    Sampled,
    Step,
    Vote,
)
from stepcheck_spec.rules.base import Violation


def read_run(
    config: Config,
    profile: Profile,
    events: Iterable[Event],
    violation: Violation | None,
    since: int = 0,
) -> Run:
    """A run that conforms ends with its scenario. The suite's checks after that are left out.

    So are the steps before `since`, in which a request that waits then costs nothing.
    """
    reader = _Reader(config, "single-phase" in profile.promises, since)
    for event in events if violation else takewhile(lambda event: not _is_probe(event), events):
        reader.hear(event)
    steps = reader.steps_until(violation.step) if violation else reader.steps
    while steps and steps[-1].idle:
        steps.pop()
    return Run(
        config, _fold(steps[since:]), frozenset(reader.probes), violation, reader.last_rows()
    )


def _is_probe(event: Event) -> bool:
    return isinstance(event, Submitted) and event.last


class _Reader:
    def __init__(self, config: Config, single_phase: bool, since: int) -> None:
        self.steps: list[StepView] = []
        self.probes: list[str] = []
        self._config = config
        self._single_phase = single_phase
        self._since = since
        self._progress: dict[str, RequestState] = {}
        self._open: dict[str, RequestState] = {}
        self._prefilling: dict[str, RequestState] = {}
        """The state of a request on the other rank that computes its prompt, if it has one."""
        self._pools = Pools(config)
        self._item_sizes: dict[str, int] = {}
        self._encodings: defaultdict[int, dict[str, int]] = defaultdict(dict)
        self._current = self._new_step()

    def hear(self, event: Event) -> None:
        match event:
            case Submitted(request, last):
                self._hear_request(request)
                self.probes += [request.id] if last else []
            case Aborted(request_id):
                self._hear_output(Output(request_id, finish=Finish.ABORTED))
            case Action():
                self._current.news.append(features.describe_action(event))
            case Notice():
                self._follow_transfer(event)
                self._current.news += features.describe_notice(event)
            case Entered(rank, name):
                self._lane(rank).calls.append(name)
            case Ran(batch, results):
                self._hear_batch(batch, results)
            case Stepped(step):
                self._hear_step(step)

    def steps_until(self, step: int) -> list[StepView]:
        """Up to the step of a violation, which may have cut that step short."""
        if step >= len(self.steps):
            self._count_blocks(Step())
            for progress, part in self._without_a_row():
                progress.sit_out(part, set(), None, step)
            self.steps.append(evolve(self._current, first=step, last=step))
        steps = self.steps[: step + 1]
        steps[-1].broken = True
        return steps

    def last_rows(self) -> tuple[tuple[int, Row], ...]:
        states = [*self._prefilling.values(), *self._progress.values()]
        states.sort(key=lambda each: each.latest_step)
        return tuple((each.rank, each.latest) for each in states if each.latest)

    def _new_step(self) -> StepView:
        step = len(self.steps)
        lanes = {
            rank: Lane(rank, encodings=dict(self._encodings[rank]))
            for rank in range(self._config.ranks)
        }
        before = self.steps[-1].flights if self.steps else {}
        flights = {at: each for at, each in before.items() if each.passage is Passage.UNDER_WAY}
        return StepView(step, step, lanes, flights=flights)

    def _hear_request(self, request: Request) -> None:
        progress = RequestState(request, self._config, request.rank)
        self._progress[request.id] = self._open[request.id] = progress
        if request.prefill_rank is not None:
            self._prefilling[request.id] = RequestState(request, self._config, request.prefill_rank)
        self._item_sizes |= {item.id: item.size for item in request.media}
        self._current.arrivals.append(request)

    def _follow_transfer(self, notice: Notice) -> None:
        flights = self._current.flights
        match notice:
            case TransferStarted(number, transfer):
                flights[number] = Flight(transfer)
            case TransferEnded(number, ok) if number in flights:
                passage = Passage.ARRIVED if ok else Passage.FAILED
                flights[number] = evolve(flights[number], passage=passage)

    def _state_on(self, rank: int, request_id: str) -> RequestState | None:
        away = self._prefilling.get(request_id)
        return away if away and away.rank == rank else self._progress.get(request_id)

    def _without_a_row(self) -> Iterator[tuple[RequestState, Part]]:
        """Each is on the rank that prefills it until that is done, and then on its own."""
        for request_id, progress in self._open.items():
            away = self._prefilling.get(request_id)
            ranks = [each.rank for each in (progress, away) if each]
            parts = (self._lane(rank).parts.get(request_id) for rank in ranks)
            if any(part and part.spans for part in parts):
                continue
            is_away = away and away.lifecycle.furthest < len(progress.request.prompt)
            state = away if away and is_away and progress.latest is None else progress
            yield state, self._part(state.rank, request_id, State.WAITING)

    def _lane(self, rank: int) -> Lane:
        return self._current.lanes.setdefault(rank, Lane(rank))

    def _part(self, rank: int, request_id: str, state: State) -> Part:
        return self._lane(rank).parts.setdefault(request_id, Part(request_id, state))

    def _hear_batch(self, batch: Batch, results: Sequence[Sampled]) -> None:
        lane, phases = self._lane(batch.rank), set()
        for row, result in zip(batch.rows, results, strict=True):
            if progress := self._state_on(batch.rank, row.request_id):
                span = progress.advance(row, result, batch.kind, self._current.first)
            else:
                span = Span(row, State.PREFILL, None)
            part = self._part(batch.rank, row.request_id, span.phase)
            part.spans.append(span)
            part.state = part.spans[0].phase
            phases.add(span.phase.value)
        seen = Kind.MIXED if len(phases) > 1 else next(iter(phases), None)
        tokens = sum(len(row.tokens) for row in batch.rows)
        slots = sum(map(self._slots, batch.rows))
        kind, stated = batch.kind or seen, bool(batch.kind)
        rows, encoded = len(batch.rows), self._encode(batch, lane)
        lane.batches.append(BatchView(kind, stated, tokens, rows, slots, encoded, batch.agreed))
        lane.calls.append(None)
        lane.copies += batch.copies
        self._current.news += features.describe_batch(batch)

    def _encode(self, batch: Batch, lane: Lane) -> int:
        """Returns how much it encodes."""
        held = self._encodings[batch.rank]
        for item in batch.drops:
            held.pop(item, None)
        sizes = [self._item_sizes.get(item, 0) for item in batch.encodes]
        held.update(zip(batch.encodes, sizes, strict=True))
        lane.encodes += batch.encodes
        lane.drops += batch.drops
        lane.encodings = dict(held)
        return sum(sizes)

    def _slots(self, row: Row) -> int:
        if row.blocks is None:
            return row.start + len(row.tokens)
        return len(set(row.blocks)) * self._config.block_size

    def _hear_step(self, step: Step) -> None:
        if not all(isinstance(vote, Vote) for vote in step.votes):
            raise AdapterError(f"a Step's votes must be Vote records, not {step.votes!r:.200}")
        if self._current.first >= self._since:
            self._take_stock(step)
        for output in step.outputs:
            self._hear_output(output)
        self._current.news += features.describe_step(step, self._config)
        self._current.votes, self._current.complete = step.votes, True
        self.steps.append(self._current)
        self._current = self._new_step()

    def _take_stock(self, step: Step) -> None:
        """The pools, and each request that got no row."""
        self._count_blocks(step)
        written = {rank: self._written(lane) for rank, lane in self._current.lanes.items()}
        for progress, part in self._without_a_row():
            part.stated = step.excluded.get(part.request_id)
            self._sit_out(progress, part, written[progress.rank])

    def _sit_out(self, progress: RequestState, part: Part, written: set[int]) -> None:
        lane, step = self._lane(progress.rank), self._current.first
        part.proven = tuple(obstacles(progress, lane, step, self._single_phase))
        reasons = [part.stated] if part.stated else part.proven
        if any(why.reason == Reason.IN_FLIGHT for why in reasons):
            part.state = State.IN_FLIGHT
        # With a result still unreported, it may have given up its blocks because it is done.
        fill, is_settled = lane.pools.get(SHARED), progress.sampled == progress.reported
        in_use = fill.used if fill and fill.exact and is_settled else None
        progress.sit_out(part, written, in_use, step)

    def _hear_output(self, output: Output) -> None:
        if not (output.tokens or output.finish):
            return
        progress = self._progress.get(output.request_id)
        part = self._part(progress.request.rank if progress else 0, output.request_id, State.ENDED)
        part.emitted += len(output.tokens)
        if progress:
            progress.reported += len(output.tokens)
        if output.finish:
            part.finish = output.finish
            self._open.pop(output.request_id, None)
            if not (part.spans or part.previous):
                part.state = State.ENDED

    def _count_blocks(self, step: Step) -> None:
        config = self._config
        free = self._pools.free(step) if config.caches else {SHARED: step.free_blocks or ()}
        for rank, lane in self._current.lanes.items():
            for pool, size in pool_sizes(config).items():
                if 0 <= rank < len(free.get(pool, ())):
                    lane.pools[pool] = Fill(size - free[pool][rank])
                elif named := self._named(lane, pool):
                    lane.pools[pool] = Fill(len(named), exact=False)

    def _named(self, lane: Lane, pool: int) -> set[int]:
        """With several caches, a block below 0 lies outside every pool."""
        homes = self._pools.homes
        pairs = (pair for row in _rows(lane) for pair in blocks_needed(row, self._config))
        return {block for at, block in pairs if not homes or (homes[at] == pool and block >= 0)}

    def _written(self, lane: Lane) -> set[int]:
        config, rows = self._config, _rows(lane)
        return {block for row in rows for _, block in blocks_by_cache(row, config, Use.WRITTEN)}


def _rows(lane: Lane) -> list[Row]:
    return [span.row for part in lane.parts.values() for span in part.spans]


def _fold(steps: list[StepView]) -> list[StepView]:
    folded: list[StepView] = []
    for each in steps:
        if not (folded and _continues(folded[-1], each)):
            folded.append(each)
            continue
        stretch = folded[-1]
        stretch.last = each.last
        if stretch != each:  # An idle group still votes and runs placeholders, now and then.
            stretch.votes = ()
            stretch.lanes = {
                rank: evolve(lane, batches=[], calls=[]) for rank, lane in each.lanes.items()
            }
    return folded


def _continues(stretch: StepView, each: StepView) -> bool:
    if stretch.idle and each.idle:
        pools = [[lane.pools for lane in one.lanes.values()] for one in (stretch, each)]
        return pools[0] == pools[1] and stretch.flights == each.flights
    return stretch == each
