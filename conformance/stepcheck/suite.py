"""The conformance suite: one test for each rule, one for the baseline and one for the evidence.

To run it in your own repository, put `from stepcheck.suite import *` in a test file.

A rare fault is often met by another rule's search. So the first test to run starts every search,
and each test then gives the verdict on its own rule over all the scenarios that were played.
"""

import pytest

from stepcheck.report.verdicts import Report

__all__ = ["STEPCHECK_RULES", "test_baseline", "test_evidence"]

STEPCHECK_RULES = None
"""In its place the plugin collects `test_token_budget` and so on, and a project's own rules."""


def test_baseline(stepcheck_report: Report) -> None:
    """The adapter has dropped no feature and narrowed no range, to pass by being checked less."""
    if not stepcheck_report.results.baseline:
        pytest.skip("there is no baseline; --stepcheck-accept=REASON writes one")
    if drift := stepcheck_report.failures().get("baseline"):
        pytest.fail(drift, pytrace=False)


def test_evidence(stepcheck_report: Report) -> None:
    """Enough was played, and judged to its end, for the other tests' passes to mean something."""
    if shortfall := stepcheck_report.failures().get("evidence"):
        pytest.fail(shortfall, pytrace=False)
