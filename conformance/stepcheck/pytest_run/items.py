"""The test items of the suite: one for each rule, which turns its verdict into pytest's outcome."""

from collections.abc import Callable
from pathlib import Path

import pytest

from stepcheck.engines.project_rules import listed_rules
from stepcheck.files.errors import InputError
from stepcheck.report.verdicts import Report, Verdict
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.rules.catalogue import RULES

_HEADLINES = ("token-budget", "cache-capacity", "reclaim", "dp-step-type")


def rule_tests(module: pytest.Collector, start: Path) -> list[pytest.Item]:
    """The four headline invariants come first, and the rules of the project at `start` last."""
    try:
        own = [rule.id for rule in listed_rules(start)]
    except (InputError, AdapterError):
        own = []  # The search meets the same fault, and reports it once.
    return [
        pytest.Function.from_parent(module, name=f"test_{id.replace('-', '_')}", callobj=_test(id))
        for id in dict.fromkeys((*_HEADLINES, *RULES, *own))
    ]


def _test(rule: str) -> Callable[[Report], None]:
    def test(stepcheck_report: Report) -> None:
        result = stepcheck_report.rules[rule]
        if result.failure:
            pytest.fail(result.failure, pytrace=False)
        if result.verdict is Verdict.KNOWN:
            pytest.xfail(result.remark)
        if result.verdict is not Verdict.PASS:
            pytest.skip(f"{result.verdict}: {result.remark}")

    return test
