"""What a search has seen. The tallies of all searches add up to the report."""

from collections import Counter
from typing import Any, NamedTuple

from attrs import define, field, fields, frozen

from stepcheck.explain.timeline import Timeline
from stepcheck.generators.shrink import size
from stepcheck.run.runner import Outcome
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario

_RANGED = [each.name for each in fields(Config) if each.name != "options"]
_MOST_SAMPLES = 2000
_EXERCISERS = 20


class Cause(NamedTuple):
    """What tells one failure from another."""

    rule: str
    clause: str
    place: str

    @classmethod
    def of(cls, violation: Violation) -> "Cause":
        return cls(violation.rule, violation.clause, violation.place)


class Exhausted(NamedTuple):
    """A scope of which every scenario was played."""

    bounds: str
    scenarios: int
    conforming: int


@frozen
class Finding:
    """A scenario that breaks a rule."""

    scenario: Scenario
    violation: Violation
    traits: frozenset[str] = frozenset()
    """What it uses, and what happened in its run."""
    story: str = ""
    """The explanation, once the scenario has been shrunk."""
    timeline: Timeline | str = field(default="no second run recorded it", eq=False, repr=False)
    """Its picture for report.html, or why there is none."""

    @property
    def size(self) -> tuple[int, ...]:
        return size(self.scenario)


@frozen
class Sample:
    """A scenario that conforms."""

    scenario: Scenario
    traits: frozenset[str]
    exercised: frozenset[str]


@define
class Tally:
    scenarios: int = 0
    steps: int = 0
    pool_fillers: int = 0
    """The scenarios in which a request that fits could need the whole pool."""
    compared: int = 0
    uncompared: int = 0
    exercised: Counter[str] = field(factory=Counter)
    broken: Counter[str] = field(factory=Counter)
    """For each rule, the scenarios that broke it, be that new, known or waived."""
    findings: dict[Cause, Finding] = field(factory=dict)
    """The smallest new failure of each cause."""
    common: dict[Cause, frozenset[str]] = field(factory=dict)
    """The traits that all new failures of a cause have."""
    samples: list[Sample] = field(factory=list)
    """Kept only for a run that writes a baseline."""
    ranges: dict[str, tuple[Any, Any]] = field(factory=dict)
    """The least and the most of each config field after `fit`, and of the largest request."""
    exhausted: Exhausted | None = None

    def count(self, scenario: Scenario, largest_request: int, outcome: Outcome) -> None:
        self.scenarios += 1
        self.steps += outcome.steps
        spare = scenario.config.num_blocks * scenario.config.block_size - largest_request
        self.pool_fillers += spare < scenario.config.block_size and scenario.config.num_blocks > 1
        self.compared += outcome.compared
        self.uncompared += outcome.uncompared
        self.exercised.update(outcome.exercised)
        self.broken.update(outcome.waived)
        if outcome.violation:
            self.broken[outcome.violation.rule] += 1
        for name in _RANGED:
            self._widen(name, getattr(scenario.config, name))
        self._widen("largest_request", largest_request)

    def wants(self, scenario: Scenario, outcome: Outcome) -> bool:
        """Whether a counted scenario is worth keeping as a sample."""
        if len(self.samples) < _MOST_SAMPLES and size(scenario)[0] <= 4 and outcome.steps < 100:
            return True
        return any(self.exercised[rule] <= _EXERCISERS for rule in outcome.exercised)

    def keep(self, finding: Finding) -> bool:
        """Returns whether it is the smallest of its cause so far."""
        cause = Cause.of(finding.violation)
        self._narrow(cause, finding.traits)
        if cause not in self.findings or finding.size < self.findings[cause].size:
            self.findings[cause] = finding
        return self.findings[cause] is finding

    def add(self, other: "Tally") -> None:
        self.scenarios += other.scenarios
        self.steps += other.steps
        self.pool_fillers += other.pool_fillers
        self.compared += other.compared
        self.uncompared += other.uncompared
        self.exercised += other.exercised
        self.broken += other.broken
        self.exhausted = self.exhausted or other.exhausted
        for finding in other.findings.values():
            self.keep(finding)
        for cause, traits in other.common.items():
            self._narrow(cause, traits)
        self.samples += other.samples
        for name, ends in other.ranges.items():
            for end in ends:
                self._widen(name, end)

    def _narrow(self, cause: Cause, traits: frozenset[str]) -> None:
        self.common[cause] = self.common.get(cause, traits) & traits

    def _widen(self, name: str, value: Any) -> None:
        least, most = self.ranges.setdefault(name, (value, value))
        if not least <= value <= most:
            self.ranges[name] = min(least, value), max(most, value)
