"""Searches around the failures that are about to be accepted.

One bug has several symptoms, and whichever the baseline lacks would be new to the next seed.
The neighbours that conform make the closest near misses.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, cycle

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding, Symptom
from stepcheck.failures.traits import traits_of
from stepcheck.generators.mutate import mutate, reshape
from stepcheck.generators.scenario import generate
from stepcheck.generators.shrink import size
from stepcheck.generators.simpler import FEW_REQUESTS, LIMITS
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in, with_config, with_request
from stepcheck.scenarios.mutant import Moment
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job, Spent
from stepcheck.search.reproducer import Reducer
from stepcheck.search.strains import strains_for
from stepcheck.search.totals import Totals
from stepcheck_spec.scenario import Scenario

_NEIGHBOURS, _STRAINED = 400, 300
_ODDS_OF_RESHAPING = 0.3


def survey(reducer: Reducer, totals: Totals, known: Sequence[Finding]) -> Totals:
    """Adds to totals whose findings are shrunk. Each further symptom is shrunk and surveyed too."""
    queue = [*known, *totals.findings.values()]
    searched: set[frozenset[str]] = set()
    for finding in queue:
        job = Job(reducer.harness, Allowance(_NEIGHBOURS))
        with suppress(Spent):
            _walk_around(job, finding.scenario)
        if (features := frozenset(features_in(finding.scenario))) not in searched:
            searched.add(features)
            job.totals.add(_strain_every_rule(reducer.harness, features))
        around = job.totals.findings
        for symptom, each in list(around.items()):
            if symptom in totals.findings:
                around.drop(symptom)
            else:
                around.replace(reducer.reproducer(each))
        queue += around.values()
        totals.add(job.totals)
    return totals


def _strain_every_rule(harness: Harness, features: frozenset[str]) -> Totals:
    """With the features that a bug needs, since under other traffic it breaks other rules."""
    job, choices = Job(harness, Allowance(_STRAINED)), Choices(0)
    shapes = [each for own in strains_for(job.target.profile).values() for each in own]
    with suppress(Spent):
        for shape in cycle(shapes):
            shape = evolve(shape, on=shape.on | features, off=shape.off - features)
            job.play(generate(job.target, choices, shape))
    return job.totals


def _walk_around(job: Job, scenario: Scenario) -> None:
    """The nearest scenarios, then a walk that gives each way of failing an equal turn."""
    target, choices = job.target, Choices(0)
    ways: dict[object, Scenario] = {None: scenario}
    nearest = (target.adapt(each, oversize=False) for each in _a_little_larger(scenario))
    walk = (_neighbour(target, choices, choices.pick(list(ways.values()))) for _ in count())
    for neighbour in chain(nearest, walk if scenario.requests else ()):
        outcome = job.play(neighbour).outcome
        if outcome.violation and neighbour.requests:
            way = Symptom.of(outcome.violation), traits_of(target, neighbour, outcome)
            ways[way] = min(ways.get(way, neighbour), neighbour, key=size)


def _a_little_larger(scenario: Scenario) -> Iterator[Scenario]:
    """With one limit, length or time raised by one, or by a block."""
    for more in {1, scenario.config.block_size}:
        for name in LIMITS:
            yield with_config(scenario, **{name: getattr(scenario.config, name) + more})
        for index, request in enumerate(scenario.requests[:FEW_REQUESTS]):
            yield with_request(scenario, index, max_tokens=request.max_tokens + more)
            yield with_request(scenario, index, prompt=request.prompt + request.prompt[-1:] * more)
            if request.aborts is None:
                yield with_request(scenario, index, arrives=request.arrives + more)
            else:
                yield with_request(scenario, index, aborts=request.aborts + more)


def _neighbour(target: Target, choices: Choices, scenario: Scenario) -> Scenario:
    if choices.chance(_ODDS_OF_RESHAPING):
        return reshape(target, choices, scenario)
    focus, config = choices.pick(scenario.requests), scenario.config
    step = focus.aborts or focus.arrives
    moment = Moment(step, focus.id, config.max_batch_tokens, config.num_blocks)
    return mutate(target, choices, scenario, moment)
