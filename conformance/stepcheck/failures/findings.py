"""Failures, and how one is told from another.

A search meets the same bug hundreds of times. Keeping every failing scenario would bury a second
bug under the first, so failures are grouped by their symptom, and only the smallest of each is
kept.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from attrs import field, frozen

from stepcheck.explain.timeline import Timeline
from stepcheck.generators.shrink import Size, size
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario


class Symptom(NamedTuple):
    """The rule, its clause and, for a crash, the exception and the function that raised it."""

    rule: str
    clause: str
    place: str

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
        symptom = finding.symptom
        self._narrow(symptom, finding.traits)
        if symptom not in self or finding.size < self[symptom].size:
            self._smallest[symptom] = finding
        return self[symptom] is finding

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
