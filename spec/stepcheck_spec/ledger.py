"""The bookkeeping that all rules share. It turns events into facts, and judges nothing.

It knows each request's tokens and progress, who may hold blocks, and whether the engine may stand
still. A feature that changes one of those answers does so through an `Amendment`, and so need not
touch the rules that ask.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import TypeVar

from stepcheck_spec.events import Action, Notice
from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, Rank, Report, TrackedRequest
from stepcheck_spec.history import History
from stepcheck_spec.records import Batch, Config, Feature, Kind, Output, Request, Row, Sampled, Step

_PREFILL, _DECODE = Kind.PREFILL, Kind.DECODE

REMEMBERED_TOKENS = 1_000_000
"""Of requests that ended long ago. Beyond this the oldest are forgotten, or memory would grow."""
_TOKENS_PER_REQUEST = 100
"""What a request costs to remember, apart from its tokens."""


class Amendment:
    """One feature's part of the ledger. It hears each event before any rule does."""

    def __init__(self, ledger: "Ledger") -> None:
        self.ledger = ledger

    def on_submit(self, tracked: TrackedRequest) -> None:
        """A request has just been submitted."""

    def on_action(self, action: Action) -> None:
        """The engine has answered an action, of this feature or of another."""

    def on_notice(self, notice: Notice) -> None:
        """The engine has dealt with the executor, other than by a batch."""

    def on_step(self, step: Step) -> None:
        """The engine has returned from a step."""

    def may_bind(self, rank: Rank) -> bool:
        """Whether a limit of the feature's own could now keep a rank's requests waiting."""
        return False


AnyAmendment = TypeVar("AnyAmendment", bound=Amendment)


class Ledger:
    """Every request's progress so far, and who may hold blocks."""

    def __init__(
        self,
        config: Config,
        largest_request: int,
        patience: int,
        amendments: Iterable[type[Amendment]],
    ) -> None:
        self.config = config
        self.largest_request = largest_request
        self.patience = patience
        self.step = 0
        self.submitted = 0
        self.requests: dict[str, TrackedRequest] = {}
        self.forgotten: dict[str, bool] = {}
        """The requests that have left `requests`, each with whether it had reported its finish."""
        self.ranks = [Rank(index) for index in range(config.ranks)]
        self.open: dict[str, TrackedRequest] = {}
        """The requests of all ranks that have not ended, in the order of submission."""
        self.lingering: deque[tuple[int, Rank, str]] = deque()
        """Ended requests that may still hold blocks, each with the last quiet step allowed."""
        self.holds: set[Feature] = set()
        """The features that now allow the whole engine to stand still. Such a step is *held*."""
        self.splits_prompts = config.chunked_prefill
        """Whether a row may stop before the end of its prompt."""
        self.troubled_at = -1
        """The latest step in which something happened that may make an open request fail."""
        self._moving_since = 0
        """The first step after the last one that was held."""
        self._ended: deque[tuple[int, int, TrackedRequest]] = deque()
        """The ended requests in `requests`, each with the step of its end and its cost."""
        self._remembered = 0
        self._quiet_steps = 0
        self._quiet = True
        self._examined: CheckedBatch | None = None
        self._amendments = [amendment(self) for amendment in amendments]

    def amendment(self, kind: type[AnyAmendment]) -> AnyAmendment:
        """A feature's own bookkeeping for this run."""
        return next(each for each in self._amendments if isinstance(each, kind))

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.config.block_size)

    def steps_since(self, step: int) -> int:
        """How long the engine has had since a step. Every such count starts again after a hold."""
        return 0 if self.holds else self.step - max(step, self._moving_since)

    def has_another_limit(self, rank: Rank) -> bool:
        """Whether something other than the budget, the seats and the pool may bind there."""
        return any(amendment.may_bind(rank) for amendment in self._amendments)

    def may_fail(self, tracked: TrackedRequest) -> bool:
        return self.troubled_at >= tracked.submitted_at

    def hold(self, rank: Rank, holder: str, blocks: int) -> None:
        """From now on so many more blocks may be in use."""
        rank.holders[holder] = blocks
        rank.holder_blocks += blocks

    def let_go(self, rank: Rank, holder: str) -> None:
        """They must be free again after `patience` quiet steps."""
        self.lingering.append((self._quiet_steps + self.patience, rank, holder))

    def may_wait(self, tracked: TrackedRequest, runs_ahead: bool = False) -> bool:
        """Whether an open request may go without a row in this step, however much room there is.

        It may while the engine is held, and once the model has sampled its last token. It also may
        while it can have a result in flight, unless the engine `runs_ahead` of those.
        """
        history, last_row_at = tracked.history, None if runs_ahead else tracked.last_row_at
        return (
            bool(self.holds)
            or (last_row_at is not None and self.steps_since(last_row_at) <= self.config.overlap)
            or tracked.tokens_left <= 0
            or not tracked.stop_tokens.isdisjoint(history.tokens[history.settled :])
        )

    def submit(self, request: Request, last: bool) -> TrackedRequest:
        size = len(request.prompt) + request.max_tokens
        lookahead = (self.config.overlap + 1) * (self.config.draft_tokens + 1)
        tracked = TrackedRequest(
            request.id,
            request,
            History(request),
            serial=self.submitted,
            submitted_at=self.step,
            fits=size <= self.largest_request,
            full_blocks=self.blocks_for(size + lookahead),
            last=last,
            homes=(request.rank,),
        )
        rank = self.ranks[request.rank]
        self.submitted += 1
        self.requests[tracked.id] = self.open[tracked.id] = rank.open[tracked.id] = tracked
        for amendment in self._amendments:
            amendment.on_submit(tracked)
        for home in tracked.homes:
            self.hold(self.ranks[home], tracked.id, tracked.full_blocks)
        return tracked

    def act(self, action: Action) -> None:
        for amendment in self._amendments:
            amendment.on_action(action)

    def note(self, notice: Notice) -> None:
        for amendment in self._amendments:
            amendment.on_notice(notice)

    def abort(self, request_id: str) -> None:
        if tracked := self.requests.get(request_id):
            self._end(tracked)
            tracked.aborted_at = self.step

    def examine(self, batch: Batch) -> CheckedBatch:
        """Read a batch against the past. The model and the rules see it before `apply`."""
        if self._examined and self._examined.batch is batch:
            return self._examined
        ran = self._examined = CheckedBatch(batch, [], [], [])
        size, phase = self.config.block_size, None if self.config.prefix_cache else _DECODE
        for index, row in enumerate(batch.rows):
            ran.tokens += len(row.tokens)
            tracked, start = self.requests.get(row.request_id), row.start
            if tracked is None or batch.rank not in tracked.homes:
                continue
            table, own, end = tracked.table, tracked.history.tokens, start + 1
            if (
                start == tracked.fresh_from == tracked.furthest < tracked.reach
                and len(own) == end
                and row.tokens == (own[start],)
                and (row.blocks is table or row.blocks == table)
                and row.slots is row.write_slots is None
                and row.num_drafts == 0
            ):
                ran.rows.append(
                    CheckedRow(index, row, tracked, end, end, phase, table, size, len(table), True)
                )
            elif checked := self._novel(index, row, tracked):
                ran.rows.append(checked)
                ran.novel.append(checked)
                if not tracked.furthest:
                    ran.starts.append(tracked)
                if checked.phase is _PREFILL:
                    ran.prefill = ran.prefill or checked
        if phase:
            ran.decode = next((checked for checked in ran.rows if checked.phase is _DECODE), None)
        return ran

    def apply(self, ran: CheckedBatch, results: Sequence[Sampled]) -> None:
        self._examined, ran.results = None, results
        if 0 <= ran.batch.rank < len(self.ranks):
            rank = self.ranks[ran.batch.rank]
            rank.batches.append(ran)
            rank.tokens += ran.tokens
            rank.rows += len(ran.batch.rows)
        if ran.prefill:
            self._quiet = False
        for checked in ran.rows:
            tracked, end = checked.tracked, checked.own_end
            tracked.fresh_from = tracked.history.record(end, results[checked.index].tokens)
            tracked.last_row_at, tracked.latest_end = self.step, end
            if end > tracked.furthest:
                tracked.furthest = end
        for checked in ran.novel:
            tracked, row = checked.tracked, checked.row
            tracked.table = checked.table or ()
            plain = row.slots is None and not tracked.ended
            room = min(len(tracked.table) * checked.width, self.config.max_model_len)
            tracked.reach = room if plain else 0

    def close_step(self, step: Step) -> CheckedStep:
        """Take in a step's outputs. The rules see the step after this, and before `next_step`."""
        for amendment in self._amendments:
            amendment.on_step(step)
        if self.holds:
            self._quiet, self._moving_since = False, self.step + 1
        self._quiet_steps += self._quiet
        while self.lingering and self.lingering[0][0] < self._quiet_steps:
            _, rank, request_id = self.lingering.popleft()
            rank.holder_blocks -= rank.holders.pop(request_id)
        routine, reports = 0, []
        for output in step.outputs:
            tracked = self.open.get(output.request_id)
            if (
                tracked
                and not output.finish
                and not tracked.stop_tokens
                and tracked.reported < tracked.request.max_tokens
                and tracked.history.settle(output.tokens)
            ):
                tracked.reported += 1
                routine += 1
            elif output.tokens or output.finish:
                reports.append(self._report(output))
        finishes = [report for report in reports if report.finish]
        return CheckedStep(routine, reports, finishes, self._quiet, step)

    def next_step(self) -> None:
        self.step += 1
        self._quiet = True
        for rank in self.ranks:
            rank.batches, rank.tokens, rank.rows = [], 0, 0

    def forget(self) -> TrackedRequest | None:
        """Give up the tokens of the oldest ended request, if too many are remembered."""
        if self._remembered <= REMEMBERED_TOKENS or self.step - self._ended[0][0] <= self.patience:
            return None
        _, cost, tracked = self._ended.popleft()
        self._remembered -= cost
        del self.requests[tracked.id]
        self.forgotten[tracked.id] = tracked.finished_at is not None
        return tracked

    def _novel(self, index: int, row: Row, tracked: TrackedRequest) -> CheckedRow | None:
        """None unless the row carries the request's own tokens."""
        start, own = row.start, len(row.tokens) - row.num_drafts
        if start < 0 or row.num_drafts < 0 or own < 1:
            return None
        if tracked.history.first_foreign(start, row.tokens[:own]) is not None:
            return None
        phase: Kind | None = _DECODE
        if own > 1 or start + own < len(tracked.request.prompt):
            phase = _PREFILL
        elif self.config.prefix_cache or tracked.fresh_from is None or start < tracked.fresh_from:
            phase = None
        table, width, before = row.blocks, self.config.block_size, tracked.table
        if table is None:
            table, width = row.slots, 1
        extends = table is before or (table is not None and table[: len(before)] == before)
        kept = len(before) if extends else 0
        end = start + len(row.tokens)
        return CheckedRow(index, row, tracked, start + own, end, phase, table, width, kept, False)

    def _report(self, output: Output) -> Report:
        tracked = self.requests.get(output.request_id)
        if tracked is None:
            return self._report_of_untracked(output)
        history, tokens, finished = tracked.history, output.tokens, tracked.finished_at is not None
        foreign = history.first_foreign(history.settled, tokens)
        report = Report(
            tracked.id, tracked, tokens, output.finish, tracked.reported, finished, foreign
        )
        tracked.reported += len(tokens)
        history.settled += len(tokens)
        if output.finish and not finished:
            self._end(tracked)
            tracked.finished_at = self.step
        return report

    def _report_of_untracked(self, output: Output) -> Report:
        finished = self.forgotten.get(output.request_id)
        if output.finish and finished is False:
            self.forgotten[output.request_id] = True
        return Report(output.request_id, None, output.tokens, output.finish, 0, bool(finished))

    def _end(self, tracked: TrackedRequest) -> None:
        if tracked.ended:
            return
        rank, cost = (
            self.ranks[tracked.request.rank],
            len(tracked.history.tokens) + _TOKENS_PER_REQUEST,
        )
        tracked.reach = 0
        del self.open[tracked.id], rank.open[tracked.id]
        for home in tracked.homes:
            self.let_go(self.ranks[home], tracked.id)
        self._ended.append((self.step, cost, tracked))
        self._remembered += cost
