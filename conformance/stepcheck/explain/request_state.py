"""How far one request has come, as far as its rows and outputs show."""

from attrs import define, field

from stepcheck.explain.blocks import blocks_needed
from stepcheck.explain.records import Part, Span, State
from stepcheck.run.lifecycle import Lifecycle, Move
from stepcheck_spec.records import Config, Kind, Reason, Request, Row, Sampled


@define
class RequestState:
    """No event says "preempted", so that is told from later rows, and marked in hindsight."""

    request: Request
    config: Config
    rank: int
    """A request that is prefilled on another rank has a state on each."""
    latest: Row | None = None
    latest_step: int = 0
    lifecycle: Lifecycle = field(factory=Lifecycle)
    sampled: int = 0
    reported: int = 0
    _advanced: bool = False
    _absences: list[Part] = field(factory=list)
    """Its steps since its latest row."""
    _trouble: int | None = None
    """The first of those with a sign of preemption."""
    _loss: str = ""

    @property
    def lost(self) -> bool:
        return bool(self._loss)

    def advance(self, row: Row, result: Sampled, kind: str | None, step: int) -> Span:
        end, prompt = row.start + len(row.tokens) - row.num_drafts, len(self.request.prompt)
        lifecycle = self.lifecycle
        if lifecycle.move(row) is Move.WENT_BACK:
            self._mark_preempted(f"it goes back to position {row.start} at step {step}")
        phase = State.DECODE if self._decodes(row, kind) else State.PREFILL
        span = Span(
            row,
            phase,
            prompt,
            max(row.start - lifecycle.computed, 0),
            row.start < lifecycle.furthest,
        )
        self._advanced = end > lifecycle.furthest
        self.latest, self.latest_step = row, step
        lifecycle.advance(row, result)
        if end >= prompt:
            self.sampled = max(self.sampled, end + len(result.tokens) - prompt)
        self._absences, self._trouble, self._loss = [], None, ""
        return span

    def sit_out(self, part: Part, written: set[int], in_use: int | None, step: int) -> None:
        """Note a step without a row, with the blocks that others wrote and the engine's count."""
        if self.latest is None:
            return
        part.previous = self.latest
        taken: set[int] = set()
        if written and not self._loss:
            taken = written & {block for _, block in blocks_needed(self.latest, self.config)}
        starved = part.stated and part.stated.reason == Reason.CACHE_CAPACITY
        kept = self.lifecycle.own_end
        freed = (
            in_use is not None and not self.config.caches and in_use * self.config.block_size < kept
        )
        if self._trouble is None and (taken or starved or freed):
            self._trouble = len(self._absences)
        self._absences.append(part)
        if self._loss:
            part.state, part.loss = State.PREEMPTED, self._loss
        # A prefix cache may have swapped the block for an equal one, and slots may share a block.
        elif taken and self.latest.blocks is not None and not self.config.prefix_cache:
            self._mark_preempted(f"its block {min(taken)} is overwritten at step {step}")
        elif freed:
            self._mark_preempted(f"fewer blocks are in use after step {step} than it had")

    def _mark_preempted(self, loss: str) -> None:
        self._loss = self._loss or loss
        for part in self._absences[self._trouble :]:
            if self._trouble is not None or part.state is not State.IN_FLIGHT:
                part.state, part.loss = State.PREEMPTED, self._loss

    def _decodes(self, row: Row, kind: str | None) -> bool:
        """Where the spec lets a row be either, the batch's kind decides."""
        if self._own(row) != 1 or row.start < max(
            len(self.request.prompt), self.lifecycle.furthest
        ):
            return False
        return kind != Kind.PREFILL or (self._advanced and not self.config.prefix_cache)

    @staticmethod
    def _own(row: Row) -> int:
        return len(row.tokens) - row.num_drafts
