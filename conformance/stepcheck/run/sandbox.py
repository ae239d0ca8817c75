"""Plays scenarios in another process, so that an engine may hang or die and the run goes on."""

from typing import Protocol, Self

from attrs import evolve

from stepcheck.run.coverage import Coverage
from stepcheck.run.process import Heartbeat, Tell, Worker
from stepcheck.run.real_model import RealModel
from stepcheck.run.runner import Outcome, Streamer, new_checker, outcome_of, play
from stepcheck_spec.engine import Engine
from stepcheck_spec.events import Crashed, Event
from stepcheck_spec.scenario import Scenario


class Player(Protocol):
    """Whatever can play a scenario on an engine."""

    def play(self, scenario: Scenario, short_timeout: bool = False) -> Outcome: ...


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
        self, scenario: Scenario, short_timeout: bool = False, shadow_only: bool = False
    ) -> Outcome:
        """`short_timeout` is for an engine known to hang. It is not good enough for a report."""
        if self._model and not shadow_only:
            return self.trace(scenario, short_timeout)[0]
        if self._has_crashed:
            return self._record(scenario, short_timeout)[0]
        result = self._exchange(scenario, None, short_timeout)
        if isinstance(result, Outcome):
            return result
        # The checker died with the worker. Watch the same crash again, from outside.
        self._has_crashed = True
        step, events = self._heartbeat.step, list[Event]()
        again = self._exchange(scenario, events, short_timeout=True)
        if isinstance(again, Outcome) or (again.call, self._heartbeat.step) != (result.call, step):
            events = []
        return self._judge(scenario, [*events, result], step)

    def trace(self, scenario: Scenario, short_timeout: bool = False) -> tuple[Outcome, list[Event]]:
        """Play a scenario, and keep its events up to the first violation."""
        outcome, events = self._record(scenario, short_timeout)
        if self._model:
            return self._model.review(outcome, events, new_checker(self._engine, scenario.config))
        return outcome, events

    def _record(self, scenario: Scenario, short_timeout: bool) -> tuple[Outcome, list[Event]]:
        events: list[Event] = []
        result = self._exchange(scenario, events, short_timeout)
        if isinstance(result, Crashed):
            events.append(result)
            result = self._judge(scenario, events, self._heartbeat.step)
        return result, events

    def _judge(self, scenario: Scenario, events: list[Event], step: int) -> Outcome:
        checker = new_checker(self._engine, scenario.config)
        for event in events:
            checker.feed(event)
        last = events[-1]
        outcome = evolve(
            outcome_of(checker), hung=isinstance(last, Crashed) and last.how == "hangs"
        )
        if outcome.violation and len(events) == 1:
            return evolve(outcome, violation=evolve(outcome.violation, step=step))
        return outcome

    def _exchange(
        self, scenario: Scenario, events: list[Event] | None, short_timeout: bool
    ) -> Outcome | Crashed:
        if self._worker is None:
            self._worker = Worker(self._play_inside, self._heartbeat, self._show_output)
        order, heard = (scenario, events is not None), [] if events is None else events
        timeout = self._engine.profile.timeout
        result: Outcome | Crashed = self._worker.perform(
            order, heard.append, timeout, short_timeout
        )
        if isinstance(result, Crashed):
            self.close()
        return result

    def _play_inside(self, order: tuple[Scenario, bool], tell: Tell) -> Outcome:
        scenario, stream = order
        coverage, streamers = Coverage(scenario.config), [Streamer(tell)] if stream else []
        outcome = play(self._engine, scenario, self._heartbeat, coverage, *streamers)
        return evolve(
            outcome, situations=coverage.reached, transitions=frozenset(coverage.transitions)
        )
