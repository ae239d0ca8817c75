"""The scenarios that conformed in a run that writes a baseline, and which of them it stores.

An accepted failure is told from a new one mostly by its symptom, which a second bug may share. What
gives that bug away is that it breaks a scenario which used to conform. So the baseline has a digest
of every such scenario, and a varied few hundred in full, which any later run can play.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice

from attrs import define, field, frozen

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Entry, digest
from stepcheck.failures.traits import traits_of
from stepcheck.generators.shrink import size
from stepcheck.run.coverage import Situation
from stepcheck.run.runner import Outcome
from stepcheck.scenarios.differences import measures
from stepcheck_spec.scenario import Scenario

_MOST_SMALL = 2000
_SMALL_REQUESTS, _SMALL_STEPS = 6, 100
_MOST_TOKENS = 20_000
_OF_EACH_RULE = 20
_NEAR_MISSES_PER_TRAIT = 5
_MOST_FOR_VARIETY = 400
_MOST_DIGESTS = 20_000


@frozen
class Sample:
    scenario: Scenario
    digest: str
    traits: frozenset[str]
    exercised: frozenset[str]
    situations: frozenset[Situation]
    is_small: bool


@define
class Samples:
    digests: set[str] = field(factory=set)
    failing: set[str] = field(factory=set)
    """The digests of the scenarios that did not conform."""
    kept: list[Sample] = field(factory=list)
    _seen: Counter[object] = field(factory=Counter)
    """How many scenarios have exercised each rule, and had each value of each config field."""

    def offer(self, target: Target, scenario: Scenario, outcome: Outcome) -> None:
        """Small ones are kept, the first few that exercise a rule, and the first of each size."""
        name, requests = digest(scenario), scenario.requests
        if outcome.violation:
            self.failing.add(name)
        if outcome.violation or outcome.cut or name in self.digests:
            return
        if len(self.digests) < _MOST_DIGESTS:
            self.digests.add(name)
        if sum(len(each.prompt) for each in requests) > _MOST_TOKENS:
            return
        is_small = len(requests) <= _SMALL_REQUESTS and outcome.steps < _SMALL_STEPS
        values = measures(scenario.config).items()
        self._seen.update([*outcome.exercised, *values])
        if (
            (is_small and len(self.kept) < _MOST_SMALL)
            or any(self._seen[rule] <= _OF_EACH_RULE for rule in outcome.exercised)
            or any(self._seen[value] == 1 for value in values)
        ):
            traits, situations = traits_of(target, scenario, outcome), frozenset(outcome.situations)
            self.kept.append(
                Sample(scenario, name, traits, outcome.exercised, situations, is_small)
            )

    def add(self, other: "Samples") -> None:
        self.digests |= other.digests
        self.failing |= other.failing
        self.kept += other.kept

    def to_store(self, entries: Sequence[Entry], has_excuses: bool) -> list[Scenario]:
        """The choice does not depend on the order in which they were played."""
        samples = [each for each in self.kept if each.digest not in self.failing]
        samples.sort(key=lambda each: (not each.is_small, each.digest))
        chosen = [*_exercisers(samples), *_extremes(samples)]
        chosen += [each for entry in entries for each in _near_misses(entry, samples)]
        if has_excuses:
            chosen += _varied(samples)
        return list(dict.fromkeys(chosen))


def _exercisers(samples: Sequence[Sample]) -> Iterator[Scenario]:
    """With one of these for each rule, being exercised does not depend on the luck of a seed."""
    for rule in sorted({rule for each in samples for rule in each.exercised}):
        yield min((each.scenario for each in samples if rule in each.exercised), key=size)


def _extremes(samples: Sequence[Sample]) -> Iterator[Scenario]:
    """The least and the most of each config field. A `fit` that narrows one would change these."""
    measured = [(measures(each.scenario.config), each.scenario) for each in samples]
    for name in sorted({name for values, _ in measured for name in values}):
        having = [(values[name], scenario) for values, scenario in measured if name in values]
        for end in (min, max):
            extreme = end(value for value, _ in having)
            yield next(scenario for value, scenario in having if value == extreme)


def _near_misses(entry: Entry, samples: Sequence[Sample]) -> Iterator[Scenario]:
    """Scenarios that conform, though the entry would excuse them."""
    near = [each for each in samples if entry.needs <= each.traits and each.is_small]
    for trait in sorted({trait for each in near for trait in each.traits}):
        scenarios = dict.fromkeys(each.scenario for each in near if trait in each.traits)
        yield from islice(scenarios, _NEAR_MISSES_PER_TRAIT)


def _varied(samples: Sequence[Sample]) -> Iterator[Scenario]:
    """Again and again, the one that adds the most situations."""
    left = [(set(each.situations), each.scenario) for each in samples if each.is_small]
    for _ in range(_MOST_FOR_VARIETY):
        if not (left := [pair for pair in left if pair[0]]):
            return
        situations, scenario = max(left, key=lambda pair: len(pair[0]))
        yield scenario
        covered = set(situations)
        for unseen, _ in left:
            unseen -= covered
