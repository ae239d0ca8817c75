"""The test items of the suite: one for each rule, which turns its verdict into pytest's outcome."""

from collections.abc import Callable, Sequence

import pytest

from stepcheck.files.errors import printable
from stepcheck.report.verdicts import Report, Verdict
from stepcheck_spec.rules.catalogue import RULES

_HEADLINES = ("token-budget", "cache-capacity", "reclaim", "dp-step-type")


def rule_tests(module: pytest.Collector, own: Sequence[str]) -> list[pytest.Item]:
    """The four headline invariants come first, and the project's `own` rules last."""
    return [
        pytest.Function.from_parent(module, name=f"test_{id.replace('-', '_')}", callobj=_test(id))
        for id in dict.fromkeys((*_HEADLINES, *RULES, *own))
    ]


def _test(rule: str) -> Callable[[Report], None]:
    def test(stepcheck_report: Report) -> None:
        result = stepcheck_report.rules[rule]
        if failure := stepcheck_report.failures().get(rule):
            pytest.fail(failure, pytrace=False)
        if result.verdict is Verdict.KNOWN:
            pytest.xfail(printable(result.remark))
        if result.verdict is not Verdict.PASS:
            pytest.skip(f"{result.verdict}: {printable(result.remark)}")

    return test
