"""The known defects of a run, one for each bug, however many symptoms and entries it has.

Entries that give the same reason are one cause. An accepted bug often has several, as when a leak
also starves a later request.
"""

from collections.abc import Iterator

from attrs import frozen

from stepcheck.failures.findings import Finding, Symptom
from stepcheck.search.results import Results
from stepcheck_spec.rules.base import count


@frozen
class Cause:
    reason: str
    by_cure: bool
    """Every failure that it excused went away with its cure. If not, they only looked like it."""
    failures: dict[Symptom, int]
    """How many it has excused of each symptom."""
    finding: Finding
    """The smallest of its own scenarios, which tells its story."""

    @property
    def how(self) -> str:
        return "cure" if self.by_cure else "symptom"

    def __str__(self) -> str:
        excused = count(sum(self.failures.values()), "failure")
        symptoms = ", ".join(map(str, self.failures))
        return f"Known: {self.reason}. {excused} excused by {self.how}: {symptoms}."


def causes_of(results: Results) -> Iterator[Cause]:
    live = [(each, each.finding) for each in results.known if each.finding]
    for reason in dict.fromkeys(each.reason for each, _ in live):
        own = [(each, finding) for each, finding in live if each.reason == reason]
        failures = {finding.symptom: 0 for _, finding in own}
        failures |= {
            symptom: times
            for (excuse, symptom), times in sorted(results.totals.excused.items())
            if excuse == reason
        }
        smallest = min(
            (finding for _, finding in own), key=lambda each: (len(each.past), each.size)
        )
        yield Cause(reason, all(each.has_cure for each, _ in own), failures, smallest)
