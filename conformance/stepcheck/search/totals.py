"""What one search has seen. The totals of all searches, on all workers, add up to the report."""

from collections import Counter
from typing import Any, NamedTuple

from attrs import define, field

from stepcheck.failures.findings import Findings, Symptom
from stepcheck.scenarios.differences import RANGED
from stepcheck.search.harness import Played
from stepcheck.search.samples import Samples

_SUMS = (
    *("scenarios", "generated", "cut", "swallowed", "unplayed", "steps", "pool_fillers"),
    *("compared", "uncompared", "exercised", "broken", "excused", "met"),
)


class Exhausted(NamedTuple):
    """A scope of which every scenario was played."""

    bounds: str
    scenarios: int
    conforming: int


@define
class Totals:
    scenarios: int = 0
    generated: int = 0
    """Those that a search made, and that were not cut."""
    cut: int = 0
    """Those that overran before their own requests had been served."""
    swallowed: int = 0
    """Those that a known or a waived failure ended before then."""
    unplayed: int = 0
    """The built-in scenarios that there was no time for."""
    steps: int = 0
    pool_fillers: int = 0
    """The scenarios in which a request that fits could need the whole pool."""
    compared: int = 0
    uncompared: int = 0
    """The rows whose logits a real model checked, and those that it had to leave out."""
    exercised: Counter[str] = field(factory=Counter)
    broken: Counter[str] = field(factory=Counter)
    """For each rule, the scenarios that broke it, be that new, known or waived."""
    excused: Counter[tuple[str, Symptom]] = field(factory=Counter)
    """By the reason of a known defect, the failures of each symptom that it has excused."""
    findings: Findings = field(factory=Findings)
    """The new failures."""
    met: Counter[Symptom] = field(factory=Counter)
    """How many scenarios had each of them."""
    unrepeated: Findings = field(factory=Findings)
    """Those that did not happen again in a new process."""
    transitions: set[int] = field(factory=set)
    samples: Samples = field(factory=Samples)
    """Kept only for a run that writes a baseline."""
    ranges: dict[str, tuple[Any, Any]] = field(factory=dict)
    """The least and the most of each config field after `fit`, and of the largest request."""
    exhausted: Exhausted | None = None

    def count(self, played: Played, largest_request: int) -> None:
        config, outcome = played.scenario.config, played.outcome
        self.scenarios += 1
        self.steps += outcome.steps
        if not outcome.served:
            self.cut += outcome.cut
            self.swallowed += not (outcome.cut or played.new)
        spare = config.num_blocks * config.block_size - largest_request
        self.pool_fillers += spare < config.block_size and config.num_blocks > 1
        self.compared += outcome.compared
        self.uncompared += outcome.uncompared
        self.exercised.update(outcome.exercised)
        self.transitions |= outcome.transitions
        failures = [*played.new[:1], *(finding for _, finding in played.excused)]
        self.broken.update(outcome.waived | {each.violation.rule for each in failures})
        self.excused.update((known.reason, finding.symptom) for known, finding in played.excused)
        self.met.update(finding.symptom for finding in played.new)
        if played.unrepeated:
            self.unrepeated.keep(played.unrepeated)
        for name in RANGED:
            self._widen(name, getattr(config, name))
        self._widen("largest_request", largest_request)

    def add(self, other: "Totals") -> None:
        for name in _SUMS:
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.exhausted = self.exhausted or other.exhausted
        self.transitions |= other.transitions
        self.findings.add(other.findings)
        self.unrepeated.add(other.unrepeated)
        self.samples.add(other.samples)
        for name, ends in other.ranges.items():
            for end in ends:
                self._widen(name, end)

    def _widen(self, name: str, value: Any) -> None:
        least, most = self.ranges.setdefault(name, (value, value))
        if not least <= value <= most:
            self.ranges[name] = min(least, value), max(most, value)
