"""Searches around the failures that are about to be accepted.

One bug has several symptoms, and whichever the baseline lacks would be new to the next seed.
So would a symptom be that also shows without a feature which its entry needs. The neighbours that
conform make the closest near misses.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, cycle

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Entry
from stepcheck.failures.findings import Finding, Symptom
from stepcheck.failures.traits import traits_of
from stepcheck.generators.mutate import mutate, reshape
from stepcheck.generators.scenario import generate
from stepcheck.generators.shrink import size
from stepcheck.generators.simpler import FEW_REQUESTS, LIMITS
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in, with_config, with_request
from stepcheck.scenarios.mutant import Moment
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.focus import Focus
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job, Spent
from stepcheck.search.needs import needs_of
from stepcheck.search.reproducer import Reducer
from stepcheck.search.totals import Totals
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

_NEIGHBOURS, _STRAINED, _WITHOUT_EACH_NEED = 400, 300, 150
_ODDS_OF_RESHAPING = 0.3


def survey(reducer: Reducer, totals: Totals, known: Sequence[tuple[Entry, Finding]]) -> Totals:
    """Adds to totals whose findings are shrunk. Each further symptom is shrunk and surveyed too."""
    queue: list[tuple[Entry | None, Finding]] = [*known]
    queue += [(None, finding) for finding in totals.findings.values()]
    searched: set[Focus] = set()
    for entry, finding in queue:
        job = Job(reducer.harness, Allowance(_NEIGHBOURS))
        with suppress(Spent):
            _walk_around(job, finding.scenario)
        needs = entry.needs if entry else needs_of(finding.symptom, totals)
        for focus, scenarios in _probes(finding, needs.intersection(Feature)):
            if focus not in searched:
                searched.add(focus)
                job.totals.add(_strain(reducer.harness, focus, scenarios))
        around = job.totals.findings
        for symptom, each in list(around.items()):
            if symptom in totals.findings:
                around.drop(symptom)
            else:
                around.replace(reducer.reproducer(each))
        queue += [(None, each) for each in around.values()]
        job.totals.met.clear()  # These were sought for their likeness, and so show no frequency.
        totals.add(job.totals)
    return totals


def _probes(finding: Finding, needs: frozenset[str]) -> Iterator[tuple[Focus, int]]:
    """Under other traffic a bug breaks other rules, and it may do without what it seems to need."""
    yield Focus(frozenset(features_in(finding.scenario))), _STRAINED
    its_rule = frozenset({finding.violation.rule})
    for need in sorted(needs):
        yield Focus(needs - {need}, its_rule, without=frozenset({need})), _WITHOUT_EACH_NEED


def _strain(harness: Harness, focus: Focus, scenarios: int) -> Totals:
    job, choices = Job(harness, Allowance(scenarios)), Choices(0)
    shapes = [each for own in focus.strains(job.target.profile).values() for each in own]
    with suppress(Spent):
        for shape in cycle(shapes or [focus.aim(Shape())]):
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
