"""What an accepted failure's entry needs."""

import pytest

from stepcheck import Config, Scenario
from stepcheck.failures.findings import Finding
from stepcheck.search.needs import needs_of
from stepcheck.search.totals import Totals
from stepcheck_spec.rules.base import Violation

SCENARIO = Scenario(Config(8, 2, 2, 4, 8), [])


def meet(totals, rule, times, *traits):
    finding = Finding(SCENARIO, Violation(rule, "", 0, ""), frozenset(traits))
    totals.findings.keep(finding)
    totals.met[finding.symptom] += times
    return finding.symptom


def test_it_needs_what_all_the_failures_had_but_not_what_happened_in_them():
    totals = Totals()
    meet(totals, "reclaim", 1, "abort", "drafts", "aborted")
    symptom = meet(totals, "reclaim", 1, "abort", "priority", "aborted")
    assert needs_of(symptom, totals) == {"abort"}


@pytest.mark.parametrize(("times", "needs"), [(2, {"abort"}), (50, {"abort", "priority"})])
def test_only_a_rare_symptom_is_taken_for_a_face_of_another(times, needs):
    totals = Totals()
    meet(totals, "reclaim", 50, "abort")
    meet(totals, "output", 50, "drafts")
    assert needs_of(meet(totals, "progress", times, "abort", "priority"), totals) == needs
