"""Whether an engine does the same thing twice. If it does not, no seed makes a run repeatable."""

import math
import sys
import time
from collections.abc import Sequence
from itertools import zip_longest

from attrs import frozen

from stepcheck.engines.identity import Identity
from stepcheck.engines.project_rules import held_to
from stepcheck.engines.registry import address_of
from stepcheck.engines.remote import python_engine
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import Outcome
from stepcheck.run.sandbox import Sandbox
from stepcheck.run.terms import Terms
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.loads import ORDINARY
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Event, Ran, Stepped
from stepcheck_spec.rules.own import own_rules
from stepcheck_spec.scenario import Scenario

_SCENARIOS = 12
_BRIEFLY = Terms(steps=300)


@frozen
class Divergence:
    scenario: Scenario
    step: int


def find_divergence(
    target: Target, sandbox: Sandbox, twin: Target, seconds: float = math.inf
) -> Divergence | None:
    """Play some busy scenarios twice, in two processes and in opposite orders.

    It begins no more once it has used half of `seconds`.
    """
    choices, halfway = Choices("determinism"), time.time() + seconds / 2
    runs: list[tuple[Scenario, Outcome, list[Event]]] = []
    while len(runs) < _SCENARIOS and (not runs or time.time() < halfway):
        scenario = generate(target, choices, Shape(load=ORDINARY))
        runs.append((scenario, *sandbox.trace(scenario, _BRIEFLY, short_timeout=True)))
    with Sandbox(twin.engine) as other:
        for scenario, outcome, events in reversed(runs):
            if outcome.hung:
                continue
            pairs = zip_longest(_steps(events), _steps(other.trace(scenario, _BRIEFLY)[1]))
            for step, (first, second) in enumerate(pairs):
                if first != second:
                    return Divergence(scenario, step)
    return None


def in_a_new_interpreter(target: Target, identity: Identity) -> Target:
    """A fork hashes strings as its parent does, and so hides any reliance on the order of a set."""
    python, path = (identity.python, []) if identity.python else (sys.executable, sys.path)
    if address_of(identity.name, identity.start).location.startswith("exec:"):
        return target
    try:
        twin = python_engine(python, identity.name, identity.start, path)
        return Target(target.name, held_to(twin, own_rules(target.profile)))
    except (InputError, AdapterError):  # Only this process can import it.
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
