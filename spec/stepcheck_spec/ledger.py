"""The bookkeeping that all rules share. It turns events into facts, and judges nothing."""

from collections import deque
from collections.abc import Sequence

from stepcheck_spec.facts import Life, Pass, Rank, Report, Turn, Work
from stepcheck_spec.history import History
from stepcheck_spec.records import Batch, Config, Kind, Output, Request, Row, Sampled, Step

_PREFILL, _DECODE = Kind.PREFILL, Kind.DECODE


class Ledger:
    """Every request's life so far, and who may hold blocks."""

    def __init__(self, config: Config, largest_request: int, patience: int) -> None:
        self.config = config
        self.largest_request = largest_request
        self.patience = patience
        self.step = 0
        self.lives: dict[str, Life] = {}
        self.ranks = [Rank(index) for index in range(config.ranks)]
        self.open: dict[str, Life] = {}
        """The requests of all ranks that have not ended, in the order of submission."""
        self.lingering: deque[tuple[int, Life]] = deque()
        """Ended requests that may still hold blocks, each with the last quiet step allowed."""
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
            serial=len(self.lives),
            submitted_at=self.step,
            fits=size <= self.largest_request,
            full_blocks=self.blocks_for(size + lookahead),
            last=last,
        )
        rank = self.ranks[request.rank]
        self.lives[life.id] = self.open[life.id] = life
        rank.open[life.id] = rank.holders[life.id] = life
        rank.holder_blocks += life.full_blocks
        return life

    def abort(self, request_id: str) -> None:
        life = self.lives[request_id]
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
        ran = Pass(batch, [])
        for index, row in enumerate(batch.rows):
            ran.tokens += len(row.tokens)
            life = self.owner(row)
            if life is None or life.request.rank != batch.rank:
                continue
            work = self._work(index, row, life)
            ran.work.append(work)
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
            life = work.life
            known = len(life.history.tokens)
            life.history.record(work.own_end, results[work.index].tokens)
            life.fresh_from = known if len(life.history.tokens) > known else None
            life.furthest = max(life.furthest, work.own_end)
            life.last_row_at = self.step
            life.table = work.table or ()

    def close_step(self, step: Step) -> Turn:
        """Take in a step's outputs. The rules see the step after this, and before `next_step`."""
        self._quiet_steps += self._quiet
        while self.lingering and self.lingering[0][0] < self._quiet_steps:
            _, life = self.lingering.popleft()
            rank = self.ranks[life.request.rank]
            del rank.holders[life.id]
            rank.holder_blocks -= life.full_blocks
        reports = [self._report(out) for out in step.outputs if out.tokens or out.finish]
        return Turn(reports, step.free_blocks, step.excluded, self._quiet)

    def next_step(self) -> None:
        self.step += 1
        self._quiet = True
        for rank in self.ranks:
            rank.passes, rank.tokens, rank.rows = [], 0, 0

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
        report = Report(output.request_id, life, output.tokens, output.finish)
        if life is None:
            return report
        history = life.history
        report.offset = life.reported
        report.after_finish = life.finished_at is not None
        report.foreign = history.first_foreign(history.settled, output.tokens)
        life.reported += len(output.tokens)
        history.settled += len(output.tokens)
        if output.finish and life.finished_at is None:
            self._end(life)
            life.finished_at = self.step
        return report

    def _end(self, life: Life) -> None:
        if not life.ended:
            del self.open[life.id], self.ranks[life.request.rank].open[life.id]
            self.lingering.append((self._quiet_steps + self.patience, life))
