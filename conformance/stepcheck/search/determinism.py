"""Whether an engine does the same thing twice. If it does not, no seed makes a run repeatable."""

import sys
from collections.abc import Sequence
from itertools import zip_longest
from pathlib import Path

from attrs import frozen

from stepcheck.engines.project_rules import held_to
from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.generators.scenario import generate
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.loads import ORDINARY
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Event, Ran, Stepped
from stepcheck_spec.rules.own import own_rules
from stepcheck_spec.scenario import Scenario

_SCENARIOS = 12


@frozen
class Divergence:
    scenario: Scenario
    step: int


def find_divergence(target: Target, sandbox: Sandbox, twin: Target) -> Divergence | None:
    """Play some busy scenarios twice, in two processes and in opposite orders."""
    choices = Choices("determinism")
    scenarios = [generate(target, choices, Shape(load=ORDINARY)) for _ in range(_SCENARIOS)]
    runs = [(scenario, *sandbox.trace(scenario, short_timeout=True)) for scenario in scenarios]
    with Sandbox(twin.engine) as other:
        for scenario, outcome, events in reversed(runs):
            if outcome.hung:
                continue
            pairs = zip_longest(_steps(events), _steps(other.trace(scenario)[1]))
            for step, (first, second) in enumerate(pairs):
                if first != second:
                    return Divergence(scenario, step)
    return None


def in_a_new_interpreter(target: Target, python: str | None) -> Target:
    """A fork hashes strings as its parent does, and so hides any reliance on the order of a set."""
    try:
        twin = find_engine(target.name, Path.cwd(), python or sys.executable)
        return Target(target.name, held_to(twin, own_rules(target.profile)))
    except (InputError, AdapterError):  # It is a command, or only this process can import it.
        return target


def _steps(events: Sequence[Event]) -> list[object]:
    """What each step ran and reported. Ranks may be threads, so their order says nothing."""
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
