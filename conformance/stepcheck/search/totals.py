"""What one search has seen. The totals of all searches, on all workers, add up to the report."""

from collections import Counter
from typing import Any, NamedTuple

from attrs import define, field, fields, frozen

from stepcheck.failures.findings import Findings
from stepcheck.run.runner import Outcome
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario

_RANGED = [each.name for each in fields(Config) if each.type in (int, bool)]
"""The fields of a config that have a least and a most."""
_MOST_SAMPLES = 2000
_SMALL_SAMPLE_REQUESTS, _SMALL_SAMPLE_STEPS = 4, 100
_SAMPLES_OF_EACH_RULE = 20


class Exhausted(NamedTuple):
    """A scope of which every scenario was played."""

    bounds: str
    scenarios: int
    conforming: int


@frozen
class Sample:
    """A scenario that conforms."""

    scenario: Scenario
    traits: frozenset[str]
    exercised: frozenset[str]


@define
class Totals:
    scenarios: int = 0
    steps: int = 0
    pool_fillers: int = 0
    """The scenarios in which a request that fits could need the whole pool."""
    compared: int = 0
    uncompared: int = 0
    """The rows whose logits a real model checked, and those that it had to leave out."""
    exercised: Counter[str] = field(factory=Counter)
    broken: Counter[str] = field(factory=Counter)
    """For each rule, the scenarios that broke it, be that new, known or waived."""
    findings: Findings = field(factory=Findings)
    """The new failures."""
    samples: list[Sample] = field(factory=list)
    """Kept only for a run that writes a baseline."""
    ranges: dict[str, tuple[Any, Any]] = field(factory=dict)
    """The least and the most of each config field after `fit`, and of the largest request."""
    exhausted: Exhausted | None = None

    def count(self, config: Config, largest_request: int, outcome: Outcome) -> None:
        self.scenarios += 1
        self.steps += outcome.steps
        spare = config.num_blocks * config.block_size - largest_request
        self.pool_fillers += spare < config.block_size and config.num_blocks > 1
        self.compared += outcome.compared
        self.uncompared += outcome.uncompared
        self.exercised.update(outcome.exercised)
        self.broken.update(outcome.waived)
        if outcome.violation:
            self.broken[outcome.violation.rule] += 1
        for name in _RANGED:
            self._widen(name, getattr(config, name))
        self._widen("largest_request", largest_request)

    def wants_as_sample(self, scenario: Scenario, outcome: Outcome) -> bool:
        """Small scenarios are kept, and the first few that exercise each rule."""
        is_small = (
            len(scenario.requests) <= _SMALL_SAMPLE_REQUESTS and outcome.steps < _SMALL_SAMPLE_STEPS
        )
        if is_small and len(self.samples) < _MOST_SAMPLES:
            return True
        return any(self.exercised[rule] <= _SAMPLES_OF_EACH_RULE for rule in outcome.exercised)

    def add(self, other: "Totals") -> None:
        self.scenarios += other.scenarios
        self.steps += other.steps
        self.pool_fillers += other.pool_fillers
        self.compared += other.compared
        self.uncompared += other.uncompared
        self.exercised += other.exercised
        self.broken += other.broken
        self.exhausted = self.exhausted or other.exhausted
        self.findings.add(other.findings)
        self.samples += other.samples
        for name, ends in other.ranges.items():
            for end in ends:
                self._widen(name, end)

    def _widen(self, name: str, value: Any) -> None:
        least, most = self.ranges.setdefault(name, (value, value))
        if not least <= value <= most:
            self.ranges[name] = min(least, value), max(most, value)
