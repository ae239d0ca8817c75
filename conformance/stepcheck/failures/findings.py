"""Failures, and how one is told from another.

A search meets the same bug hundreds of times. Keeping every failing scenario would bury a second
bug under the first, so failures are grouped by their symptom, and only the smallest of each is
kept.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from attrs import field, frozen

from stepcheck.engines.target import Target
from stepcheck.explain.timeline import Timeline
from stepcheck.failures.traits import traits_of
from stepcheck.generators.shrink import Size, size
from stepcheck.run.runner import Outcome
from stepcheck.run.terms import Terms
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario


class Symptom(NamedTuple):
    """The rule, its clause and, for a crash, the exception and the function that raised it."""

    rule: str
    clause: str
    place: str

    def __str__(self) -> str:
        return "/".join(filter(None, (self.rule, self.clause))) + (
            self.place and f" ({self.place})"
        )

    @classmethod
    def of(cls, violation: Violation) -> "Symptom":
        return cls(violation.rule, violation.clause, violation.place)


@frozen
class Finding:
    """A scenario that breaks a rule."""

    scenario: Scenario
    violation: Violation
    traits: frozenset[str] = frozenset()
    """What it uses, and what happened in its run."""
    past: frozenset[str] = field(default=frozenset(), kw_only=True)
    """The codes of the failures that come before it in its run."""
    why_new: str = field(default="", kw_only=True)
    """Why it is not excused, if a known defect nearly does."""
    story: str = ""
    """The explanation, once the scenario has been shrunk."""
    timeline: Timeline | str = field(default="no second run recorded it", eq=False, repr=False)
    """Its picture for report.html, or why there is none."""

    @property
    def symptom(self) -> Symptom:
        return Symptom.of(self.violation)

    @property
    def size(self) -> Size:
        return size(self.scenario)

    @classmethod
    def of(
        cls, target: Target, scenario: Scenario, terms: Terms, outcome: Outcome
    ) -> "Finding | None":
        if outcome.violation is None:
            return None
        traits = traits_of(target, scenario, outcome)
        return cls(scenario, outcome.violation, traits, past=terms.past)


class Findings(Mapping[Symptom, Finding]):
    """The smallest failure of each symptom."""

    def __init__(self) -> None:
        self._smallest: dict[Symptom, Finding] = {}
        self.common_traits: dict[Symptom, frozenset[str]] = {}
        """What all the failures of a symptom had, the larger ones too."""

    def __getitem__(self, symptom: Symptom) -> Finding:
        return self._smallest[symptom]

    def __iter__(self) -> Iterator[Symptom]:
        return iter(self._smallest)

    def __len__(self) -> int:
        return len(self._smallest)

    def keep(self, finding: Finding) -> bool:
        """Returns whether it is the smallest of its symptom so far."""
        self._narrow(finding.symptom, finding.traits)
        if self.would_keep(finding):
            self.replace(finding)
        return self[finding.symptom] is finding

    def would_keep(self, finding: Finding) -> bool:
        return finding.symptom not in self or finding.size < self[finding.symptom].size

    def replace(self, finding: Finding) -> None:
        """Put a shrunk and explained failure in the place of the one that it came from."""
        self._smallest[finding.symptom] = finding

    def drop(self, symptom: Symptom) -> None:
        del self._smallest[symptom]

    def add(self, other: "Findings") -> None:
        for finding in other.values():
            self.keep(finding)
        for symptom, traits in other.common_traits.items():
            self._narrow(symptom, traits)

    def _narrow(self, symptom: Symptom, traits: frozenset[str]) -> None:
        self.common_traits[symptom] = self.common_traits.get(symptom, traits) & traits
