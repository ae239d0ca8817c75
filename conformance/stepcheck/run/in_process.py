"""Plays scenarios in the caller's process, where a debugger can follow the engine.

The runner judges whatever an engine raises as a crash. Here some exceptions are not the engine's:
they come from the person at the debugger, or from the test framework, through the engine's frames.
Those are passed on. Nothing guards against an engine that hangs or ends the process.
"""

import warnings
from bdb import BdbQuit

import pytest
from attrs import define, field
from hypothesis.errors import StopTest, UnsatisfiedAssumption

from stepcheck.run.runner import Observer, Outcome, play
from stepcheck.run.terms import IN_FULL, Terms
from stepcheck_spec.checker import Checker
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Event
from stepcheck_spec.scenario import Scenario

_INTERRUPTIONS = (
    BdbQuit,
    KeyboardInterrupt,
    pytest.exit.Exception,
    pytest.skip.Exception,
    pytest.fail.Exception,  # Also how pytest-timeout stops a test.
    StopTest,
    UnsatisfiedAssumption,
)


@define
class Trace(Observer):
    """One run's events, and the exception that ended it, if one did."""

    events: list[Event] = field(factory=list)
    error: BaseException | None = None

    def saw(self, event: Event, checker: Checker) -> None:
        self.events.append(event)

    def raised(self, error: BaseException) -> None:
        _pass_on_an_interruption(error)
        if self.error is None:  # After a crash, `close` may well raise too.
            self.error = error


@define
class InProcess:
    """A `Player` that keeps the trace of each scenario that it has played."""

    engine: type[Engine]
    traces: dict[tuple[Scenario, frozenset[str]], Trace] = field(factory=dict)
    """By the scenario, and what was looked past."""

    def play(
        self,
        scenario: Scenario,
        terms: Terms = IN_FULL,
        short_timeout: bool = False,
        shadow_only: bool = False,
    ) -> Outcome:
        trace = self.traces[scenario, terms.past] = Trace()
        try:
            with warnings.catch_warnings(action="default"):  # Or one might pass for a crash.
                return play(self.engine, scenario, trace, terms=terms)
        except AdapterError as fault:
            _pass_on_an_interruption(fault)
            raise

    def close(self) -> None:
        """There is no other process to start afresh in."""


def _pass_on_an_interruption(error: BaseException) -> None:
    """It may have been wrapped on its way: by an adapter, or by what watches a project's rule."""
    chain: list[BaseException] = []
    link: BaseException | None = error
    while link is not None and link not in chain:
        if isinstance(link, _INTERRUPTIONS):
            raise link
        chain.append(link)
        link = link.__cause__
