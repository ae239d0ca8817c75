"""`check`: holds an engine to the rules for one scenario, inside a test of the user's own.

The suite chooses its scenarios, plays them in a sandbox and writes a report. A property test wants
none of that: Hypothesis chooses and shrinks, pytest reports, and a debugger must be able to stop in
the engine. So `check` plays in the caller's process, through the same `Harness` as every search,
and turns the verdict into a result or an exception. docs/how-to/property-tests.md has examples.
"""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from os import PathLike
from pathlib import Path

from stepcheck.engines.in_tests import target_for
from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.failures.findings import Finding
from stepcheck.files.errors import InputError
from stepcheck.run.deadline import outside_the_deadline
from stepcheck.run.history import Run, answers_of, steps_of
from stepcheck.run.in_process import InProcess, Trace
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.search import live
from stepcheck.search.comparisons import Comparisons
from stepcheck.search.excuses import Excuses
from stepcheck.search.harness import Harness
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_PLAYED_ALONE = (
    "The suite's last request went unserved after the scenario. "
    "This is how it fails by itself, on a new engine."
)


def check(engine: type[Engine] | str, scenario: Scenario) -> Run:
    """Play a scenario on an adapter class, or on the engine of that name, and return the run.

    Raises `AssertionError` if a rule is broken that is not waived, and no known defect excuses it.
    Raises `InputError` for a scenario that the engine cannot take, and `AdapterError` for a fault
    of the adapter. An engine that hangs will hang the caller.
    """
    __tracebackhide__ = True  # pytest then points at the user's own line.
    with outside_the_deadline():
        target = target_for(engine)
        _refuse_unless_playable(target, scenario)
        player = InProcess(target.engine)
        results = Harness(target, player).play_once(scenario)
        if any(played.new for played in results) and (entries := _live_defects(target)):
            with _no_debugger(), Comparisons(target) as comparisons:
                excuses = Excuses(target, entries, comparisons)
                results = Harness(target, player, excuses).play_once(scenario)
        for finding in (played.new[0] for played in results if played.new):
            trace = player.traces[finding.scenario, finding.past]
            _blame_the_adapter_if_it_never_starts(Harness(target, player), finding, trace)
            raise AssertionError(_story(finding, trace, scenario)) from trace.error

        known = next((known for played in results for known, _ in played.excused), None)
        outcome, events = results[-1].outcome, player.traces[scenario, frozenset()].events
        return Run(
            scenario=scenario,
            steps=tuple(steps_of(events)),
            requests=answers_of(scenario, events),
            known=known,
            waived=outcome.waived,
            exercised=outcome.exercised,
            events=tuple(events),
        )


def load_scenario(path: str | PathLike[str]) -> Scenario:
    """Read a scenario file, such as one that the suite wrote for a failure."""
    return scenario_file.load(Path(path))


@cache
def _live_defects(target: Target) -> list[Known]:
    """Replayed once, when first needed. That is in a sandbox, since one may hang the engine."""
    entries = live.for_this_release(target, target.profile.known)
    with _no_debugger(), Sandbox(target.engine) as sandbox:
        return [known for known in entries if live.shown(target, sandbox, known)]


@contextmanager
def _no_debugger() -> Iterator[None]:
    """Nobody could answer a `breakpoint()` in a sandbox, which inherits this hook."""
    hook, sys.breakpointhook = sys.breakpointhook, lambda *args, **kwargs: None
    try:
        yield
    finally:
        sys.breakpointhook = hook


def _refuse_unless_playable(target: Target, scenario: Scenario) -> None:
    """A failure under a scenario that the engine never claimed to take would be a false alarm."""
    if not isinstance(scenario, Scenario):
        raise InputError(f"expected a stepcheck.Scenario, not {scenario!r:.80}")
    if not all(isinstance(request, ScriptedRequest) for request in scenario.requests):
        raise InputError("each request of a scenario must be a stepcheck.ScriptedRequest")
    try:  # One that was written in Python must pass the checks that a file does.
        scenario_file.from_json(json.loads(scenario_file.dumps(scenario)))
    except (TypeError, ValueError) as error:
        raise InputError(f"the scenario is not valid: {error}") from None
    if objection := target.objection(scenario):
        raise InputError(f"{target.name} cannot take this scenario: {objection}")


def _blame_the_adapter_if_it_never_starts(harness: Harness, finding: Finding, trace: Trace) -> None:
    if finding.violation.call == "__init__":
        try:
            harness.smoke_test()
        except AdapterError as fault:
            raise fault from trace.error


def _story(finding: Finding, trace: Trace, asked_for: Scenario) -> str:
    told = story.tell(finding.violation, finding.scenario.config, trace.events)
    told = f"{told}\n{finding.why_new}".rstrip()
    return told if finding.scenario == asked_for else f"{told}\n{_PLAYED_ALONE}"
