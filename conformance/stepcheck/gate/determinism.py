"""Whether an engine does the same thing twice. If it does not, no seed makes a run repeatable."""

from collections.abc import Sequence
from itertools import zip_longest

from attrs import frozen

from stepcheck.sandbox import Sandbox
from stepcheck.search.dice import Dice
from stepcheck.search.generate import generate
from stepcheck.search.shapes import Load, Shape
from stepcheck.subject import Subject
from stepcheck_spec.events import Event, Ran, Stepped
from stepcheck_spec.scenario import Scenario

_SCENARIOS = 12


@frozen
class Divergence:
    scenario: Scenario
    step: int


def find_divergence(subject: Subject, sandbox: Sandbox, twin: Sandbox) -> Divergence | None:
    """Play some busy scenarios twice, in two processes and in opposite orders."""
    dice = Dice("determinism")
    scenarios = [generate(subject, dice, Shape(load=Load.SMALL)) for _ in range(_SCENARIOS)]
    runs = [(scenario, _behaviour(sandbox, scenario)) for scenario in scenarios]
    for scenario, first in reversed(runs):
        second = _behaviour(twin, scenario) if first is not None else None
        if first is not None and second is not None and first != second:
            return Divergence(scenario, _first_difference(first, second))
    return None


def _behaviour(sandbox: Sandbox, scenario: Scenario) -> list[object] | None:
    """Step by step, what each rank ran and what was reported. None if it took too long to tell."""
    outcome, events = sandbox.trace(scenario, hasty=True)
    return None if outcome.hung else list(_steps(events))


def _steps(events: Sequence[Event]) -> list[object]:
    """Ranks may run on threads, so the order among them says nothing."""
    steps: list[object] = []
    batches = []
    for event in events:
        if isinstance(event, Ran):
            batches.append(event.batch)
        elif isinstance(event, Stepped):
            outputs = sorted(event.step.outputs, key=lambda output: output.request_id)
            steps.append((sorted(batches, key=lambda batch: batch.rank), outputs))
            batches = []
    return steps


def _first_difference(first: list[object], second: list[object]) -> int:
    return next(
        step for step, (one, other) in enumerate(zip_longest(first, second)) if one != other
    )
