"""The feature `pause`: the client stops the engine, as training does around a change of weights.

A pause has two phases, since an engine cannot stop at once: it has batches in flight, and its ranks
must agree on where to stop.

    pause(mode)              every rank is in `paused_ranks`           resume()
         |----- it winds down -----|----- it is complete: nothing runs -----|

From the call to the resume, the ledger counts the engine as *held*, so no other rule expects it to
move. Their clocks start again at the resume, which is how they check that everything moves again
and that nothing has leaked. The rule here covers the time in between.
"""

from typing import ClassVar

from attrs import define, field, frozen

from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedStep, TrackedRequest
from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.ledger import Amendment, Ledger
from stepcheck_spec.records import Feature, PauseMode, Step
from stepcheck_spec.rules.base import Rule


@frozen
class Paused(Action):
    """The engine has begun to pause, or has refused the mode."""

    name = "pause"
    method = "pause"
    answer = "accepted"

    mode: PauseMode = field(converter=PauseMode)
    accepted: bool


@frozen
class Resumed(Action):
    """The client has ended a pause."""

    name = "resume"
    method = "resume"


class PauseState(Amendment):
    """Whether a pause is under way, and how far it has come."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self.mode: PauseMode | None = None
        self.caught: list[TrackedRequest] = []
        """The requests that were open when it began."""
        self.first_newcomer = 0
        """The serial of the first request that was submitted after that."""
        self.stopped: set[int] = set()
        """The ranks that have said that it has completed."""

    @property
    def complete(self) -> bool:
        return self.stopped.issuperset(range(self.ledger.config.ranks))

    def on_action(self, action: Action) -> None:
        ledger = self.ledger
        if isinstance(action, Paused) and action.accepted:
            self.mode, self.caught = action.mode, list(ledger.open.values())
            self.first_newcomer = ledger.submitted
            ledger.holds.add(Feature.PAUSE)
            for tracked in self.caught if action.mode is PauseMode.ABORT else ():
                ledger.abort(tracked.id)
        elif isinstance(action, Resumed):
            self.mode, self.caught, self.stopped = None, [], set()
            ledger.holds.discard(Feature.PAUSE)

    def on_step(self, step: Step) -> None:
        if self.mode:
            self.stopped.update(step.paused_ranks)


@define(eq=False)
class PauseRule(Rule):
    """A pause completes on all ranks together, and nothing runs that its mode forbids."""

    id = "pause"
    needs = Feature.PAUSE
    ends_the_run = True
    clauses: ClassVar = {
        "newcomer": "A request that is submitted during a pause gets no row before the resume.",
        "still": "A rank that has said that it is paused launches no batch before the resume.",
        "together": "Nor does any other rank.",
        "completes": (
            "Every rank says that it is paused within `patience` steps of the call or, in the mode "
            "`wait`, of the last row or output."
        ),
        "told": (
            "In the mode `abort`, every request that was open has reported a finish when the pause "
            "completes."
        ),
        "drains": (
            "In the mode `wait`, no request that has started is left to go on after the resume. "
            "One that may have been preempted is exempt, so this is judged only without the prefix "
            "cache and `priority`, and while the pool has held all requests at full length."
        ),
    }
    exercised_when = "a pause completed that had begun while a request was open"

    _pause: PauseState | None = None
    """None unless one is under way."""
    _waiting_since: int = 0
    _was_complete: bool = False
    _pool_was_tight: bool = False
    _left_over: set[TrackedRequest] = field(factory=set)
    """The requests that had started, and that a pause in the mode `wait` has left open."""

    def on_submit(self, tracked: TrackedRequest) -> None:
        rank = self.run.ranks[tracked.request.rank]
        self._pool_was_tight |= rank.holder_blocks > self.run.config.num_blocks

    def on_action(self, action: Action) -> None:
        if isinstance(action, Paused) and action.accepted:
            self._pause = self.run.amendment(PauseState)
            self._waiting_since, self._was_complete = self.run.step, False
        elif isinstance(action, Resumed):
            self._pause = None

    def on_batch(self, ran: CheckedBatch) -> None:
        if self._pause:
            self._check_may_run(self._pause, ran)
        for checked in ran.rows if self._left_over else ():
            # Only its next row shows that a request had kept its KV, and so had been running.
            tracked = checked.tracked
            if tracked in self._left_over and checked.row.start > 0:
                message = (
                    f"a pause in the mode 'wait' completed while request {tracked.id} was running: "
                    f"it now goes on from position {checked.row.start}."
                )
                self.fail("drains", message, tracked.id)
            self._left_over.discard(tracked)

    def on_step(self, step: CheckedStep) -> None:
        pause = self._pause
        if pause is None or self._was_complete:
            return
        if pause.complete:
            self._was_complete = True
            self.exercised |= bool(pause.caught)
            self._check_completion(pause)
            return
        has_moved = step.reports or step.routine or any(rank.rows for rank in self.run.ranks)
        if has_moved and pause.mode is PauseMode.WAIT:
            self._waiting_since = self.run.step
        if (waited := self.run.step - self._waiting_since) >= self.run.patience:
            late = min(set(range(self.run.config.ranks)) - pause.stopped)
            message = (
                f"a pause in the mode '{pause.mode}' has waited for {waited} steps, "
                f"and rank {late} has not said that it is paused."
            )
            self.fail(
                "completes",
                message,
                *(tracked.id for tracked in pause.caught),
                named=(),
                ranks=[late],
            )

    def _check_may_run(self, pause: PauseState, ran: CheckedBatch) -> None:
        rank, ids = ran.batch.rank, [checked.tracked.id for checked in ran.rows]
        if rank in pause.stopped:
            message = f"rank {rank} launched a batch after it said it was paused."
            self.fail("still", message, *ids, named=(), ranks=[rank])
        if pause.stopped:
            other = min(pause.stopped)
            message = f"rank {rank} launched a batch after rank {other} said it was paused."
            self.fail("together", message, *ids, named=(), ranks=[rank, other])
        for tracked in ran.starts:
            if tracked.serial >= pause.first_newcomer:
                message = f"request {tracked.id} came during a pause, and ran before the resume."
                self.fail("newcomer", message, tracked.id)

    def _check_completion(self, pause: PauseState) -> None:
        config = self.run.config
        if pause.mode is PauseMode.ABORT:
            for tracked in pause.caught:
                if tracked.finished_at is None:
                    message = (
                        f"a pause in the mode 'abort' has completed, and request {tracked.id} "
                        "has reported no finish, so its client would wait for ever."
                    )
                    self.fail("told", message, tracked.id)
        may_preempt = self._pool_was_tight or config.priority
        if pause.mode is PauseMode.WAIT and not (may_preempt or config.prefix_cache):
            self._left_over |= {each for each in pause.caught if each.furthest and not each.ended}


MEANING = Meaning(actions=(Paused, Resumed), amendment=PauseState, core_rules=(PauseRule,))
