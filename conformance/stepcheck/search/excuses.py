"""Decides which of a scenario's failures are known, and which are new.

Two bugs can look alike, so the question is asked about the cause wherever it can be:

1. A defect with a cure excuses a failure only if the cure makes it go away. An inherited one also
   needs the stock engine to fail there.
2. A defect without a cure excuses by symptom, narrowed by what its entry says.
3. Neither excuses a scenario that is known to have conformed: one that the baseline records, one of
   the user's own, or one that conforms on the base revision.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from attrs import Factory, evolve, frozen

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import digest
from stepcheck.failures.findings import Finding
from stepcheck.failures.known import covers
from stepcheck.run.terms import Terms
from stepcheck.search.comparisons import Comparisons
from stepcheck_adapters.defects import is_built_in
from stepcheck_spec.aftermath import explains
from stepcheck_spec.profile import Known

Cured = Callable[[tuple[Known, ...]], Finding | None]
"""How the scenario fails with the cures of these defects."""


class Excused(NamedTuple):
    known: Known
    finding: Finding


@frozen
class Excuses:
    target: Target
    entries: Sequence[Known]
    """Those whose own scenarios still fail."""
    comparisons: Comparisons
    protected: Mapping[str, str] = Factory(dict)
    """The digest of each scenario that nothing excuses, and why."""

    def sort(
        self, failures: Sequence[Finding], terms: Terms
    ) -> tuple[list[Excused], list[Finding]]:
        """The failures of one run, in the order in which they came: the known ones, and the new."""
        scenario = failures[0].scenario

        @cache
        def cured(entries: tuple[Known, ...]) -> Finding | None:
            outcome = self.comparisons.with_cures(entries, scenario, terms)
            return Finding.of(self.target, scenario, terms, outcome)

        rulings = [self._rule_on(failure, cured, terms) for failure in failures]
        excused = [each for each in rulings if isinstance(each, Excused)]
        new = [each for each in rulings if isinstance(each, Finding)]
        by_symptom = [each for each in excused if each.known.cure is None]
        for failure in list(new):
            causes = (each for each, it in by_symptom if explains(it.violation, failure.violation))
            if known := next(causes, None):
                new.remove(failure)
                excused.append(Excused(known, failure))
        if excused and not new and (why := self._objection(excused, failures[0], cured, terms)):
            return [], [evolve(failures[0], why_new=why)]
        return excused, new

    @property
    def _curable(self) -> tuple[Known, ...]:
        return tuple(known for known in self.entries if known.cure)

    def _rule_on(self, failure: Finding, cured: Cured, terms: Terms) -> Excused | Finding:
        covering, why = self._covering(failure), ""
        by_cure = self._mending([known for known in covering if known.cure], failure, cured)
        for known in [*by_cure, *(known for known in covering if not known.cure)]:
            if not is_built_in(known) or self.comparisons.stock_has(known, failure, terms):
                return Excused(known, failure)
            why = (
                f"It looks like a known defect ({known.reason}), but the stock engine does not "
                "have this failure. So the subclass has a bug of its own, or leads into that one."
            )
        return evolve(failure, why_new=why)

    def _mending(self, suspects: list[Known], failure: Finding, cured: Cured) -> list[Known]:
        """The one whose cure mends a failure, or none. A scenario may meet several defects."""
        if not suspects or ((left := cured(self._curable)) and left.symptom == failure.symptom):
            return []
        suspects.sort(key=lambda known: known.rule != failure.violation.rule)
        for known in suspects if len(self._curable) > 1 else ():
            alone = cured((known,))
            if alone is None or alone.violation != failure.violation:
                return [known]
        return suspects[:1]  # There is only one, or two of them would each cause it.

    def _covering(self, failure: Finding) -> list[Known]:
        scenario, violation, traits = failure.scenario, failure.violation, failure.traits
        return [known for known in self.entries if covers(known, scenario, violation, traits)]

    def _objection(
        self, excused: Sequence[Excused], first: Finding, cured: Cured, terms: Terms
    ) -> str | None:
        """Why a run in which every failure looks known fails all the same."""
        looks = f"It looks like a known defect ({excused[0].known.reason}), but"
        if why := self.protected.get(digest(first.scenario)):
            return f"{looks} {why}."
        left = cured(self._curable) if any(known.cure for known, _ in excused) else None
        if left and all(known.cure for known in self._covering(left)):
            still = f"{left.violation.rule} is still broken: {left.violation.message}"
            return f"{looks} with the known defects cured, {still}"
        if self.comparisons.base_conforms(first, terms):
            return f"{looks} this scenario conforms on the base revision."
        return None
