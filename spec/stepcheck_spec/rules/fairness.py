"""Promises about who goes first. Each compares the requests of one rank."""

from collections import Counter
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.facts import Life, Pass, Turn
from stepcheck_spec.profile import Feature
from stepcheck_spec.rules.base import Rule


@define(eq=False)
class _StartOrder(Rule):
    """Compares each request that starts in a step with those that are left waiting by it."""

    _started: list[Life] = field(factory=list)

    def on_batch(self, ran: Pass) -> None:
        self._started += ran.starts

    def on_step(self, turn: Turn) -> None:
        started, self._started = self._started, []
        for life in started:
            for waiting in self.run.ranks[life.request.rank].open.values():
                if waiting.fits and not waiting.furthest:
                    self._compare(life, waiting)

    def _compare(self, started: Life, waiting: Life) -> None:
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

    def _compare(self, started: Life, waiting: Life) -> None:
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

    def _compare(self, started: Life, waiting: Life) -> None:
        config = self.run.config
        own, other = started.request.priority, waiting.request.priority
        if not config.priority or own == other:
            return
        self.exercised = True
        if other < own and self.run.step - waiting.submitted_at >= config.overlap:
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
            "more than `patience` requests start that came after it and are no more urgent."
        ),
    }
    exercised_when = (
        "a rank started more than `patience` requests without draining, "
        "each in a batch that left another request out"
    )

    _overtaken: Counter[str] = field(factory=Counter)
    _contested_starts: Counter[int] = field(factory=Counter)

    def on_batch(self, ran: Pass) -> None:
        if self._overtaken:
            for work in ran.work:
                self._overtaken.pop(work.life.id, None)
        if not (started := ran.starts):
            return
        rank, present = self.run.ranks[ran.batch.rank], {work.life for work in ran.work}
        left_out = [
            life
            for life in rank.open.values()
            if life.fits and life not in present and self.run.wants_a_row(life)
        ]
        self._contested_starts[rank.index] += len(started) if left_out else 0
        self.exercised |= self._contested_starts[rank.index] > self.run.patience
        for life in left_out:
            self._overtake(life, started)

    def on_step(self, turn: Turn) -> None:
        for rank in self.run.ranks:
            if not rank.open:
                self._contested_starts.pop(rank.index, None)

    def on_forget(self, life: Life) -> None:
        self._overtaken.pop(life.id, None)

    def _overtake(self, life: Life, started: list[Life]) -> None:
        self._overtaken[life.id] += sum(
            other.serial > life.serial and other.request.priority >= life.request.priority
            for other in started
        )
        if self._overtaken[life.id] > self.run.patience:
            self.fail(
                "overtaken",
                f"request {life.id} has gone without a row "
                f"while {self._overtaken[life.id]} later requests started.",
                life.id,
            )
