"""From a run's events to its steps. The events may be nonsense: that is what a failure is."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from attrs import evolve

from stepcheck.explain.obstacles import obstacles
from stepcheck.explain.records import BatchView, Lane, Part, Run, Span, State, StepView
from stepcheck.explain.request_state import RequestState, blocks_of
from stepcheck.features import catalogue as features
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Aborted, Action, Entered, Event, Notice, Ran, Stepped, Submitted
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import (
    Batch,
    Config,
    Finish,
    Kind,
    Output,
    Reason,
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
    return Run(config, _fold(steps[since:]), frozenset(reader.probes), violation)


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
        self._current = self._new_step()

    def hear(self, event: Event) -> None:
        match event:
            case Submitted(request, last):
                progress = RequestState(request, self._config)
                self._progress[request.id] = self._open[request.id] = progress
                self._current.arrivals.append(request)
                self.probes += [request.id] if last else []
            case Aborted(request_id):
                self._hear_output(Output(request_id, finish=Finish.ABORTED))
            case Action():
                self._current.news.append(features.describe_action(event))
            case Notice():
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
            self._count_blocks(())
            for progress in self._open.values():
                part = self._part(progress.request.rank, progress.request.id, State.WAITING)
                if not part.spans:
                    progress.sit_out(part, set(), None, step)
            self.steps.append(evolve(self._current, first=step, last=step))
        steps = self.steps[: step + 1]
        steps[-1].broken = True
        return steps

    def _new_step(self) -> StepView:
        step = len(self.steps)
        return StepView(step, step, {rank: Lane(rank) for rank in range(self._config.ranks)})

    def _lane(self, rank: int) -> Lane:
        return self._current.lanes.setdefault(rank, Lane(rank))

    def _part(self, rank: int, request_id: str, state: State) -> Part:
        return self._lane(rank).parts.setdefault(request_id, Part(request_id, state))

    def _hear_batch(self, batch: Batch, results: Sequence[Sampled]) -> None:
        lane, phases = self._lane(batch.rank), set()
        for row, result in zip(batch.rows, results, strict=True):
            if progress := self._progress.get(row.request_id):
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
        lane.batches.append(BatchView(kind, stated, tokens, len(batch.rows), slots))
        lane.calls.append(None)
        lane.copies += batch.copies
        self._current.news += features.describe_batch(batch)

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
        self._count_blocks(step.free_blocks or ())
        written = {rank: self._named(lane, True) for rank, lane in self._current.lanes.items()}
        for request_id, progress in self._open.items():
            rank = progress.request.rank
            if not (part := self._part(rank, request_id, State.WAITING)).spans:
                part.stated = step.excluded.get(request_id)
                self._sit_out(progress, part, written[rank])

    def _sit_out(self, progress: RequestState, part: Part, written: set[int]) -> None:
        lane, step = self._lane(progress.request.rank), self._current.first
        part.proven = tuple(obstacles(progress, lane, step, self._single_phase))
        reasons = [part.stated] if part.stated else part.proven
        if any(why.reason == Reason.IN_FLIGHT for why in reasons):
            part.state = State.IN_FLIGHT
        # With a result still unreported, it may have given up its blocks because it is done.
        counted = lane.counted and progress.sampled == progress.reported
        progress.sit_out(part, written, lane.blocks if counted else None, step)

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

    def _count_blocks(self, free_blocks: Sequence[int]) -> None:
        for rank, lane in self._current.lanes.items():
            if 0 <= rank < len(free_blocks):
                lane.blocks, lane.counted = self._config.num_blocks - free_blocks[rank], True
            else:
                lane.blocks = len(self._named(lane, False)) or None

    def _named(self, lane: Lane, written: bool) -> set[int]:
        rows = (span.row for part in lane.parts.values() for span in part.spans)
        return {block for row in rows for block in blocks_of(row, self._config, written)}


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
        pools = [[lane.blocks for lane in one.lanes.values()] for one in (stretch, each)]
        return pools[0] == pools[1]
    return stretch == each
