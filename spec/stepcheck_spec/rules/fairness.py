"""Promises about who goes first. Each compares the requests of one rank."""

from collections import Counter
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedStep, TrackedRequest
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.base import Rule


@define(eq=False)
class _StartOrder(Rule):
    """Compares each request that starts in a step with those that are left waiting by it."""

    _started: list[TrackedRequest] = field(factory=list)

    def on_batch(self, ran: CheckedBatch) -> None:
        self._started += ran.starts

    def on_step(self, step: CheckedStep) -> None:
        started, self._started = self._started, []
        for tracked in started:
            for waiting in self.run.ranks[tracked.request.rank].open.values():
                if waiting.fits and not waiting.furthest and not self.run.may_wait(waiting):
                    self._compare(tracked, waiting)

    def _compare(self, started: TrackedRequest, waiting: TrackedRequest) -> None:
        raise NotImplementedError


class Fcfs(_StartOrder):
    """First come, first served."""

    id = "fcfs"
    clauses: ClassVar = {
        "order": (
            "No request starts in a step that leaves waiting an earlier request "
            "of the same priority that fits."
        ),
    }
    exercised_when = "a request started, and one of the same priority was left waiting"

    def _compare(self, started: TrackedRequest, waiting: TrackedRequest) -> None:
        if started.request.priority != waiting.request.priority:
            return
        self.exercised = True
        if waiting.serial < started.serial:
            message = f"request {started.id} started while {waiting.id}, which came first, waits."
            self.fail("order", message, waiting.id, started.id)


class PriorityOrder(_StartOrder):
    """The more urgent request starts first."""

    id = "priority-order"
    needs = Feature.PRIORITY
    clauses: ClassVar = {
        "order": (
            "With `priority` on, no request starts in a step that leaves waiting a more urgent "
            "request that fits and was submitted at least `overlap` steps before."
        ),
    }
    exercised_when = "a request started, and one of another priority was left waiting"

    def _compare(self, started: TrackedRequest, waiting: TrackedRequest) -> None:
        config = self.run.config
        own, other = started.request.priority, waiting.request.priority
        if not config.priority or own == other:
            return
        self.exercised = True
        if other < own and self.run.steps_since(waiting.submitted_at) >= config.overlap:
            self.fail(
                "order",
                f"request {started.id} (priority {own}) started while "
                f"the more urgent {waiting.id} (priority {other}) waits.",
                waiting.id,
                started.id,
            )


@define(eq=False)
class BoundedWait(Rule):
    """No request starves under steady arrivals."""

    id = "bounded-wait"
    clauses: ClassVar = {
        "overtaken": (
            "A request that fits, and has no result in flight, never goes without a row while "
            "more than `patience` requests start that came after it and are no more urgent. "
            "Requests with items wait their turn at the encoder: only the first of them can be "
            "overtaken, and while another of them has started, only by those with items."
        ),
    }
    exercised_when = (
        "a rank started more than `patience` requests without draining, "
        "each in a batch that left another request out"
    )

    _overtaken: Counter[str] = field(factory=Counter)
    _contested_starts: Counter[int] = field(factory=Counter)

    def on_batch(self, ran: CheckedBatch) -> None:
        if self._overtaken:
            for checked in ran.rows:
                self._overtaken.pop(checked.tracked.id, None)
        if not (started := ran.starts):
            return
        rank, present = self.run.ranks[ran.batch.rank], {checked.tracked for checked in ran.rows}
        left_out = [
            tracked
            for tracked in rank.open.values()
            if tracked.fits and tracked not in present and not self.run.may_wait(tracked)
        ]
        if not left_out:
            return
        self._contested_starts[rank.index] += len(started)
        self.exercised |= self._contested_starts[rank.index] > self.run.patience
        with_items = [tracked for tracked in rank.open.values() if tracked.request.media]
        first = min(with_items, key=lambda each: (each.request.priority, each.serial), default=None)
        is_busy = any(each is not first and each.last_row_at is not None for each in with_items)
        for tracked in left_out:
            if not tracked.request.media or (tracked is first and not is_busy):
                self._overtake(tracked, started)
            elif tracked is first:
                self._overtake(tracked, [other for other in started if other.request.media])

    def on_step(self, step: CheckedStep) -> None:
        for rank in self.run.ranks:
            if not rank.open:
                self._contested_starts.pop(rank.index, None)

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._overtaken.pop(tracked.id, None)

    def _overtake(self, tracked: TrackedRequest, started: list[TrackedRequest]) -> None:
        later = [
            other.id
            for other in started
            if other.serial > tracked.serial and other.request.priority >= tracked.request.priority
        ]
        self._overtaken[tracked.id] += len(later)
        if self._overtaken[tracked.id] > self.run.patience:
            self.fail(
                "overtaken",
                f"request {tracked.id} has gone without a row "
                f"while {self._overtaken[tracked.id]} later requests started.",
                tracked.id,
                *later,
                named=[tracked.id],
            )
