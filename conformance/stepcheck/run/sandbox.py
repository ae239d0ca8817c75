"""Plays scenarios in another process, so that an engine may hang or die and the run goes on."""

from typing import NamedTuple, Protocol, Self, cast

from attrs import evolve

from stepcheck.engines.process import Heartbeat, Tell, Worker
from stepcheck.run.coverage import Coverage
from stepcheck.run.real_model import RealModel
from stepcheck.run.runner import Beating, Outcome, Streamer, new_checker, outcome_of, play
from stepcheck.run.terms import IN_FULL, Terms
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Crashed, Event, Submitted
from stepcheck_spec.scenario import Scenario


class Player(Protocol):
    """Whatever can play a scenario on an engine."""

    def play(
        self,
        scenario: Scenario,
        terms: Terms = IN_FULL,
        short_timeout: bool = False,
        shadow_only: bool = False,
    ) -> Outcome: ...

    def close(self) -> None:
        """Let go of all that earlier runs have left behind."""


class _Order(NamedTuple):
    scenario: Scenario
    terms: Terms
    stream: bool
    """Send each event to the parent as it happens."""


class Sandbox:
    """One worker process at a time, started when needed. Nothing outlives `close`."""

    def __init__(
        self, engine: type[Engine], show_output: bool = False, model: bool = False
    ) -> None:
        self._engine = engine
        self._show_output = show_output
        self._model = RealModel() if model else None
        self._heartbeat = Heartbeat()
        self._worker: Worker | None = None
        self._has_crashed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.stop()
            self._worker = None

    def play(
        self,
        scenario: Scenario,
        terms: Terms = IN_FULL,
        short_timeout: bool = False,
        shadow_only: bool = False,
    ) -> Outcome:
        """`short_timeout` is for an engine known to hang. It is not good enough for a report."""
        if self._model and not shadow_only:
            return self.trace(scenario, terms, short_timeout)[0]
        order = _Order(scenario, terms, stream=self._has_crashed)
        result, events = self._exchange(order, short_timeout)
        if isinstance(result, Outcome):
            return result
        step = self._heartbeat.step
        if not order.stream:
            # The checker died with the worker. Watch the same crash again, from outside.
            self._has_crashed = True
            again, events = self._exchange(order._replace(stream=True), short_timeout=True)
            crashes_alike = isinstance(again, Crashed) and again.call == result.call
            if not crashes_alike or self._heartbeat.step != step:
                events = []
        return self._judge(order, [*events, result], step)

    def trace(
        self, scenario: Scenario, terms: Terms = IN_FULL, short_timeout: bool = False
    ) -> tuple[Outcome, list[Event]]:
        """Play a scenario, and keep its events up to the first violation."""
        order = _Order(scenario, terms, stream=True)
        outcome, events = self._exchange(order, short_timeout)
        if isinstance(outcome, Crashed):
            events.append(outcome)
            outcome = self._judge(order, events, self._heartbeat.step)
        if self._model and not terms.past:
            return self._model.review(outcome, events, new_checker(self._engine, scenario.config))
        return outcome, events

    def _judge(self, order: _Order, events: list[Event], step: int) -> Outcome:
        """The outcome of a run whose worker is gone. Its last event is the crash."""
        checker = new_checker(self._engine, order.scenario.config, order.terms)
        for event in events:
            checker.feed(event)
        crash = cast(Crashed, events[-1])
        at_the_end = any(isinstance(each, Submitted) and each.last for each in events)
        outcome = outcome_of(
            checker, hung=crash.how == "hangs", served=at_the_end or crash.call == "close"
        )
        if outcome.violation and len(events) == 1:
            return evolve(outcome, violation=evolve(outcome.violation, step=step))
        return outcome

    def _exchange(
        self, order: _Order, short_timeout: bool
    ) -> tuple[Outcome | Crashed, list[Event]]:
        is_fresh = self._worker is None
        worker = self._worker or Worker(self._play_inside, self._heartbeat, self._show_output)
        self._worker, events = worker, list[Event]()
        try:
            result = worker.perform(
                order, events.append, self._engine.profile.timeout, short_timeout
            )
        except AdapterError:
            self.close()
            if is_fresh:
                raise
            # Earlier instances may have used something up, such as file descriptors.
            return self._exchange(order, short_timeout)
        if isinstance(result, Crashed):
            self.close()
        return result, events

    def _play_inside(self, order: _Order, tell: Tell) -> Outcome:
        coverage = Coverage(order.scenario.config)
        observers = [Beating(self._heartbeat), coverage, *[Streamer(tell)] * order.stream]
        outcome = play(self._engine, order.scenario, *observers, terms=order.terms)
        return evolve(
            outcome, situations=coverage.reached, transitions=frozenset(coverage.transitions)
        )
