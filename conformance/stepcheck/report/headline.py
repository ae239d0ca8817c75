"""A report's first line. A bare "passes" is earned only by a run with nothing to add to it."""

from collections.abc import Iterator

from attrs import frozen

from stepcheck.report.notes import Proviso, search_provisos, shown
from stepcheck.report.verdicts import Report, Verdict
from stepcheck_spec.rules.base import count
from stepcheck_spec.rules.catalogue import CORE
from stepcheck_spec.rules.exclusions import ExclusionReason

_OWED = frozenset(rule.id for rule in CORE if rule is not ExclusionReason)
"""An engine that gives no reasons has claimed nothing, so that rule leaves nothing unchecked."""


@frozen
class Headline:
    failed: list[str]
    provisos: list[str]
    """A few words for each thing that the verdict must be weighed against."""
    warnings: list[str]
    """The same in sentences."""

    def __str__(self) -> str:
        verdict = f"fails ({', '.join(self.failed)})" if self.failed else "passes"
        if not self.provisos:
            return verdict
        *others, last = self.provisos
        return f"{verdict}, with {', '.join(others)}{' and ' * bool(others)}{last}"


def headline(report: Report) -> Headline:
    provisos = list(_provisos(report))
    warnings = [shown(line, report.settings) for each in provisos for line in each.sentences]
    return Headline(list(report.failures()), [each.brief for each in provisos], warnings)


def _provisos(report: Report) -> Iterator[Proviso]:
    def having(verdict: Verdict) -> list[str]:
        return [rule for rule, result in report.rules.items() if result.verdict is verdict]

    if causes := report.causes:
        reasons = [f"Known: {each.reason}." for each in causes]
        yield Proviso(count(len(causes), "known defect"), reasons)
    if waived := having(Verdict.WAIVED):
        yield Proviso(count(len(waived), "waived rule"), [f"Waived: {', '.join(waived)}."])
    yield from search_provisos(report.results, report.settings)
    if unchecked := [rule for rule in having(Verdict.NOT_EXERCISED) if rule in _OWED]:
        sentence = f"No scenario could have broken {', '.join(unchecked)}."
        yield Proviso(f"{count(len(unchecked), 'core rule')} not exercised", [sentence])
