"""Searches around the failures that are about to be accepted.

One bug has several symptoms, and whichever the baseline lacks would be new to the next seed.
The neighbours that conform make the closest near misses.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, count

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Cause, Finding, Tally
from stepcheck.failures.traits import traits_of
from stepcheck.generators.mutate import mutate, reshape
from stepcheck.generators.shrink import adjacent, size
from stepcheck.scenarios.choices import Choices
from stepcheck.search.harness import Allowance, Lab, Spent
from stepcheck_spec.scenario import Scenario

_NEIGHBOURS = 400


def survey(lab: Lab, tally: Tally, known: Sequence[Finding]) -> Tally:
    """Adds to a tally of shrunk findings. Each further symptom is shrunk and surveyed in turn."""
    queue = [*known, *tally.findings.values()]
    for finding in queue:
        around = _around(lab, finding.scenario)
        new = {
            cause: lab.shrink(each)
            for cause, each in around.findings.items()
            if cause not in tally.findings
        }
        around.findings = new
        tally.add(around)
        queue += new.values()
    return tally


def _around(lab: Lab, scenario: Scenario) -> Tally:
    """The nearest scenarios, then a walk that gives each way of failing an equal turn."""
    lab.tally, lab.allowance = Tally(), Allowance(_NEIGHBOURS)
    target, choices = lab.target, Choices(0)
    ways: dict[object, Scenario] = {None: scenario}
    nearest = (target.adapt(each, oversize=False) for each in adjacent(scenario))
    walk = (_neighbour(target, choices, choices.pick(list(ways.values()))) for _ in count())
    with suppress(Spent):
        for neighbour in chain(nearest, walk if scenario.requests else ()):
            outcome = lab.play(neighbour)
            if outcome.violation and neighbour.requests:
                way = Cause.of(outcome.violation), traits_of(target, neighbour, outcome)
                ways[way] = min(ways.get(way, neighbour), neighbour, key=size)
    return lab.tally


def _neighbour(target: Target, choices: Choices, scenario: Scenario) -> Scenario:
    if choices.chance(0.3):
        return reshape(target, choices, scenario)
    focus, config = choices.pick(scenario.requests), scenario.config
    moment = focus.aborts or focus.arrives, focus.id, config.max_batch_tokens, config.num_blocks
    return mutate(target, choices, scenario, moment)
