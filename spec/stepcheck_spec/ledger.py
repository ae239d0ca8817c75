"""The bookkeeping that all rules share. It turns events into facts, and judges nothing."""

from collections import deque
from collections.abc import Sequence

from stepcheck_spec.facts import Life, Pass, Rank, Report, Turn, Work
from stepcheck_spec.history import History
from stepcheck_spec.records import Batch, Config, Kind, Output, Request, Row, Sampled, Step

_PREFILL, _DECODE = Kind.PREFILL, Kind.DECODE

REMEMBERED_TOKENS = 1_000_000
"""Of requests that ended long ago. Beyond this the oldest are forgotten, or memory would grow."""
_TOKENS_PER_LIFE = 100
"""What a request costs to remember, apart from its tokens."""


class Ledger:
    """Every request's life so far, and who may hold blocks."""

    def __init__(self, config: Config, largest_request: int, patience: int) -> None:
        self.config = config
        self.largest_request = largest_request
        self.patience = patience
        self.step = 0
        self.submitted = 0
        self.lives: dict[str, Life] = {}
        self.forgotten: dict[str, bool] = {}
        """The requests that have left `lives`, each with whether it had reported its finish."""
        self.ranks = [Rank(index) for index in range(config.ranks)]
        self.open: dict[str, Life] = {}
        """The requests of all ranks that have not ended, in the order of submission."""
        self.lingering: deque[tuple[int, Rank, str]] = deque()
        """Ended requests that may still hold blocks, each with the last quiet step allowed."""
        self._ended: deque[tuple[int, int, Life]] = deque()
        """The ended requests in `lives`, each with the step of its end and its cost."""
        self._remembered = 0
        self._quiet_steps = 0
        self._quiet = True

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.config.block_size)

    def wants_a_row(self, life: Life) -> bool:
        """Whether an open request has more to compute, and can have no result in flight."""
        history = life.history
        return (
            (life.last_row_at is None or self.step - life.last_row_at > self.config.overlap)
            and life.tokens_left > 0
            and life.request.stop_token not in history.tokens[history.settled :]
        )

    def submit(self, request: Request, last: bool) -> Life:
        size = len(request.prompt) + request.max_tokens
        lookahead = (self.config.overlap + 1) * (self.config.draft_tokens + 1)
        life = Life(
            request.id,
            request,
            History(request),
            serial=self.submitted,
            submitted_at=self.step,
            fits=size <= self.largest_request,
            full_blocks=self.blocks_for(size + lookahead),
            last=last,
        )
        rank = self.ranks[request.rank]
        self.submitted += 1
        self.lives[life.id] = self.open[life.id] = rank.open[life.id] = life
        rank.holders[life.id] = life.full_blocks
        rank.holder_blocks += life.full_blocks
        return life

    def abort(self, request_id: str) -> None:
        if life := self.lives.get(request_id):
            self._end(life)
            life.aborted_at = self.step

    def owner(self, row: Row) -> Life | None:
        """The request whose own tokens a row carries, or None if the row makes no sense."""
        life = self.lives.get(row.request_id)
        own = len(row.tokens) - row.num_drafts
        if life is None or row.start < 0 or row.num_drafts < 0 or own < 1:
            return None
        return life if life.history.first_foreign(row.start, row.tokens[:own]) is None else None

    def examine(self, batch: Batch) -> Pass:
        """Read a batch against the past. The rules see it before `apply` changes that past."""
        ran = Pass(batch, [], [])
        for index, row in enumerate(batch.rows):
            ran.tokens += len(row.tokens)
            life = self.owner(row)
            if life is None or life.request.rank != batch.rank:
                continue
            work = self._work(index, row, life)
            ran.work.append(work)
            if not life.furthest:
                ran.starts.append(life)
            if work.phase is _PREFILL:
                ran.prefill = ran.prefill or work
            elif work.phase is _DECODE:
                ran.decode = ran.decode or work
        return ran

    def apply(self, ran: Pass, results: Sequence[Sampled]) -> None:
        if 0 <= ran.batch.rank < len(self.ranks):
            rank = self.ranks[ran.batch.rank]
            rank.passes.append(ran)
            rank.tokens += ran.tokens
            rank.rows += len(ran.batch.rows)
        if ran.prefill:
            self._quiet = False
        for work in ran.work:
            life, history = work.life, work.life.history
            known = len(history.tokens)
            history.record(work.own_end, results[work.index].tokens)
            life.fresh_from = known if len(history.tokens) > known else None
            if work.own_end > life.furthest:
                life.furthest = work.own_end
            life.last_row_at = self.step
            life.table = work.table or ()

    def close_step(self, step: Step) -> Turn:
        """Take in a step's outputs. The rules see the step after this, and before `next_step`."""
        self._quiet_steps += self._quiet
        while self.lingering and self.lingering[0][0] < self._quiet_steps:
            _, rank, request_id = self.lingering.popleft()
            rank.holder_blocks -= rank.holders.pop(request_id)
        reports = [self._report(out) for out in step.outputs if out.tokens or out.finish]
        finishes = [report for report in reports if report.finish]
        return Turn(reports, finishes, step.free_blocks, step.excluded, self._quiet)

    def next_step(self) -> None:
        self.step += 1
        self._quiet = True
        for rank in self.ranks:
            rank.passes, rank.tokens, rank.rows = [], 0, 0

    def forget(self) -> Life | None:
        """Give up the tokens of the oldest ended request, if too many are remembered."""
        if self._remembered <= REMEMBERED_TOKENS or self.step - self._ended[0][0] <= self.patience:
            return None
        _, cost, life = self._ended.popleft()
        self._remembered -= cost
        del self.lives[life.id]
        self.forgotten[life.id] = life.finished_at is not None
        return life

    def _work(self, index: int, row: Row, life: Life) -> Work:
        end = row.start + len(row.tokens)
        own_end = end - row.num_drafts
        table, width = (
            (row.slots, 1) if row.blocks is None else (row.blocks, self.config.block_size)
        )
        before = life.table
        extends = table is before or (table is not None and table[: len(before)] == before)
        phase = self._phase(life, row.start, own_end)
        kept = len(before) if extends else 0
        return Work(index, row, life, own_end, end, phase, table, width, kept)

    def _phase(self, life: Life, start: int, end: int) -> Kind | None:
        if end - start > 1 or end < len(life.request.prompt):
            return _PREFILL
        if self.config.prefix_cache or life.fresh_from is None or start < life.fresh_from:
            return None
        return _DECODE

    def _report(self, output: Output) -> Report:
        life = self.lives.get(output.request_id)
        if life is None:
            return self._report_without_life(output)
        history, tokens, finished = life.history, output.tokens, life.finished_at is not None
        foreign = history.first_foreign(history.settled, tokens)
        report = Report(life.id, life, tokens, output.finish, life.reported, finished, foreign)
        life.reported += len(tokens)
        history.settled += len(tokens)
        if output.finish and not finished:
            self._end(life)
            life.finished_at = self.step
        return report

    def _report_without_life(self, output: Output) -> Report:
        finished = self.forgotten.get(output.request_id)
        if output.finish and finished is False:
            self.forgotten[output.request_id] = True
        return Report(output.request_id, None, output.tokens, output.finish, 0, bool(finished))

    def _end(self, life: Life) -> None:
        if life.ended:
            return
        rank, cost = self.ranks[life.request.rank], len(life.history.tokens) + _TOKENS_PER_LIFE
        del self.open[life.id], rank.open[life.id]
        self.lingering.append((self._quiet_steps + self.patience, rank, life.id))
        self._ended.append((self.step, cost, life))
        self._remembered += cost
