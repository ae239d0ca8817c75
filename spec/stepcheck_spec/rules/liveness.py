"""Rules that an engine which does nothing would break."""

from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import Crashed
from stepcheck_spec.facts import CheckedBatch, CheckedStep, Rank, TrackedRequest
from stepcheck_spec.rules.base import Broken, Rule, Violation

_FREE_TOKENS, _FREE_RECOMPUTATIONS = 200, 20
"""What an engine may recompute without advancing. Only a true livelock comes near it."""


@define(eq=False)
class Progress(Rule):
    """The engine neither stalls nor goes round in circles."""

    id = "progress"
    ends_the_run = True
    clauses: ClassVar = {
        "stall": (
            "While a request has not ended, the engine as a whole never goes `patience` steps "
            "without a row or an output."
        ),
        "livelock": (
            "Between two advances (a new position or an output), it recomputes at most 200 tokens "
            "plus 20 times the full lengths of the requests that are open or still running."
        ),
    }
    exercised_when = "a request was open during a step"

    _idle_since: int = 0
    _recomputed: int = 0
    _allowance: int = 0

    def on_batch(self, ran: CheckedBatch) -> None:
        if not ran.batch.rows:
            return
        self._idle_since = self.run.step + 1
        if any(checked.own_end > checked.tracked.furthest for checked in ran.rows):
            self._recomputed = self._allowance = 0
            return
        self._recomputed += sum(checked.own_end - checked.row.start for checked in ran.rows)
        requests = {*self.run.open.values(), *(checked.tracked for checked in ran.rows)}
        blocks = sum(tracked.full_blocks for tracked in requests)
        allowance = _FREE_TOKENS + _FREE_RECOMPUTATIONS * blocks * self.run.config.block_size
        self._allowance = max(self._allowance, allowance)
        if self._recomputed > self._allowance:
            self.fail(
                "livelock",
                f"the engine has recomputed {self._recomputed} tokens "
                "without reaching a new position or giving an output.",
                *self.run.open,
                named=(),
            )

    def on_step(self, step: CheckedStep) -> None:
        if step.reports or step.routine:
            self.exercised = True
            self._idle_since = self.run.step + 1
            self._recomputed = self._allowance = 0
        if self.run.holds:  # Until a transfer frees its blocks, an engine may try in vain.
            self._recomputed = 0
        oldest = next(iter(self.run.open.values()), None)
        if oldest is None:
            return
        self.exercised = True
        idle = 1 + self.run.steps_since(max(self._idle_since, oldest.submitted_at))
        if idle >= self.run.patience and not self.run.holds:
            self.fail(
                "stall",
                f"request {oldest.id} has not ended, "
                f"and {idle} steps have passed without a row or an output.{_excuse(step, oldest)}",
                *self.run.open,
                named=[oldest.id],
            )


@define(eq=False)
class ContinuousAdmission(Rule):
    """A new request joins those that are running. A static batcher fails this."""

    id = "continuous-admission"
    clauses: ClassVar = {
        "admit": (
            "While requests that fit wait on a rank and its others decode, one of those waiting "
            "starts within `patience` quiet steps, provided that there is plenty of room: a seat "
            "is free, all the requests that may hold blocks fill at most half the pool at full "
            "length, and each waiting prompt, with the decodes, fills at most half the budget."
        ),
    }
    exercised_when = (
        "a request waited with plenty of room, while another had more than `patience` tokens "
        "left to decode"
    )

    _waits: dict[int, tuple[TrackedRequest, int]] = field(factory=dict)
    """For each rank, its oldest waiting request and the quiet steps counted against it."""

    def on_batch(self, ran: CheckedBatch) -> None:
        if not ran.rows:
            return
        rank = self.run.ranks[ran.batch.rank]
        if not self.exercised and self._due(rank):
            running = (tracked for tracked in rank.open.values() if tracked.furthest)
            self.exercised = any(tracked.tokens_left > self.run.patience for tracked in running)
        if ran.starts:
            self._waits.pop(rank.index, None)

    def on_step(self, step: CheckedStep) -> None:
        for rank in self.run.ranks:
            due = self._due(rank)
            waiting, steps = self._waits.pop(rank.index, (None, 0))
            if due is None:
                continue
            steps = (steps if due is waiting else 0) + (step.quiet and rank.rows > 0)
            self._waits[rank.index] = due, steps
            if steps > self.run.patience:
                self.fail(
                    "admit",
                    f"request {due.id} has waited for {steps} quiet steps while others decode, "
                    f"with a seat, half the pool and half the budget to spare.{_excuse(step, due)}",
                    *rank.open,
                    named=[due.id],
                )

    def _due(self, rank: Rank) -> TrackedRequest | None:
        """The oldest waiting request, if the provisos hold."""
        config = self.run.config
        if self.run.holds or 2 * rank.holder_blocks > config.num_blocks:
            return None
        waiting = [tracked for tracked in rank.open.values() if not tracked.furthest]
        decoding = len(rank.open) - len(waiting)
        if not waiting or not decoding:
            return None
        if len(rank.holders) - len(waiting) >= config.max_batch_requests:
            return None
        if not all(
            tracked.fits and (tracked.prefilled or not tracked.furthest)
            for tracked in rank.open.values()
        ):
            return None
        prompt = max(len(tracked.request.prompt) for tracked in waiting)
        tokens = prompt + decoding * (1 + config.draft_tokens)
        has_room = 2 * tokens <= config.max_batch_tokens and not self.run.has_another_limit(rank)
        return waiting[0] if has_room else None


class NoCrash(Rule):
    """Every call returns."""

    id = "no-crash"
    ends_the_run = True
    clauses: ClassVar = {
        "raises": "No call raises.",
        "hangs": "No call outlasts `timeout`.",
        "exits": "No call ends the process.",
    }
    exercised_when = "the engine made a step"

    def on_step(self, step: CheckedStep) -> None:
        self.exercised = True

    def on_crash(self, crash: Crashed) -> None:
        violation = Violation(
            self.id,
            crash.how,
            self.run.step,
            f"{crash.call}() {crash.detail}",
            requests=tuple(self.run.open),
            place=crash.place,
            traceback=crash.traceback,
            call=crash.call,
            named=(),
        )
        raise Broken(violation)


def _excuse(step: CheckedStep, tracked: TrackedRequest) -> str:
    """What the engine says of a request that it leaves out. It tells one stall from another."""
    why = step.record.excluded.get(tracked.id)
    return f" The engine's reason: {why.reason}." if why else ""
