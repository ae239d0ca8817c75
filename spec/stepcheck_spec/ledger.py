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
        self._examined: Pass | None = None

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

    def examine(self, batch: Batch) -> Pass:
        """Read a batch against the past. The model and the rules see it before `apply`."""
        if self._examined and self._examined.batch is batch:
            return self._examined
        ran = self._examined = Pass(batch, [], [], [])
        size, phase = self.config.block_size, None if self.config.prefix_cache else _DECODE
        for index, row in enumerate(batch.rows):
            ran.tokens += len(row.tokens)
            life, start = self.lives.get(row.request_id), row.start
            if life is None or life.request.rank != batch.rank:
                continue
            table, own, end = life.table, life.history.tokens, start + 1
            if (
                start == life.fresh_from == life.furthest < life.reach
                and len(own) == end
                and row.tokens == (own[start],)
                and (row.blocks is table or row.blocks == table)
                and row.slots is row.write_slots is None
                and row.num_drafts == 0
            ):
                ran.work.append(
                    Work(index, row, life, end, end, phase, table, size, len(table), True)
                )
            elif work := self._novel(index, row, life):
                ran.work.append(work)
                ran.novel.append(work)
                if not life.furthest:
                    ran.starts.append(life)
                if work.phase is _PREFILL:
                    ran.prefill = ran.prefill or work
        if phase:
            ran.decode = next((work for work in ran.work if work.phase is _DECODE), None)
        return ran

    def apply(self, ran: Pass, results: Sequence[Sampled]) -> None:
        self._examined = None
        if 0 <= ran.batch.rank < len(self.ranks):
            rank = self.ranks[ran.batch.rank]
            rank.passes.append(ran)
            rank.tokens += ran.tokens
            rank.rows += len(ran.batch.rows)
        if ran.prefill:
            self._quiet = False
        for work in ran.work:
            life, end = work.life, work.own_end
            life.fresh_from = life.history.record(end, results[work.index].tokens)
            life.last_row_at = self.step
            if end > life.furthest:
                life.furthest = end
        for work in ran.novel:
            life, row = work.life, work.row
            life.table = work.table or ()
            plain = row.slots is None and not life.ended
            room = min(len(life.table) * work.width, self.config.max_model_len)
            life.reach = room if plain else 0

    def close_step(self, step: Step) -> Turn:
        """Take in a step's outputs. The rules see the step after this, and before `next_step`."""
        self._quiet_steps += self._quiet
        while self.lingering and self.lingering[0][0] < self._quiet_steps:
            _, rank, request_id = self.lingering.popleft()
            rank.holder_blocks -= rank.holders.pop(request_id)
        routine, reports = 0, []
        for output in step.outputs:
            life = self.open.get(output.request_id)
            if (
                life
                and not output.finish
                and life.request.stop_token is None
                and life.reported < life.request.max_tokens
                and life.history.settle(output.tokens)
            ):
                life.reported += 1
                routine += 1
            elif output.tokens or output.finish:
                reports.append(self._report(output))
        finishes = [report for report in reports if report.finish]
        return Turn(routine, reports, finishes, step.free_blocks, step.excluded, self._quiet)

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

    def _novel(self, index: int, row: Row, life: Life) -> Work | None:
        """None unless the row carries the request's own tokens."""
        start, own = row.start, len(row.tokens) - row.num_drafts
        if start < 0 or row.num_drafts < 0 or own < 1:
            return None
        if life.history.first_foreign(start, row.tokens[:own]) is not None:
            return None
        phase: Kind | None = _DECODE
        if own > 1 or start + own < len(life.request.prompt):
            phase = _PREFILL
        elif self.config.prefix_cache or life.fresh_from is None or start < life.fresh_from:
            phase = None
        table, width, before = row.blocks, self.config.block_size, life.table
        if table is None:
            table, width = row.slots, 1
        extends = table is before or (table is not None and table[: len(before)] == before)
        kept = len(before) if extends else 0
        end = start + len(row.tokens)
        return Work(index, row, life, start + own, end, phase, table, width, kept, False)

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
        life.reach = 0
        del self.open[life.id], rank.open[life.id]
        self.lingering.append((self._quiet_steps + self.patience, rank, life.id))
        self._ended.append((self.step, cost, life))
        self._remembered += cost
