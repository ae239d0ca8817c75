"""Search together, judge separately.

A rare fault is often met by another rule's search. So each Hypothesis test is registered as its
rule's search, and pytest collects in its place an item that gives the verdict of all searches.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import hypothesis
import pytest
from hypothesis import strategies as st

from stepcheck.generators.strategies import scenarios
from stepcheck.report.verdicts import Report
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.harness import Lab
from stepcheck_spec.scenario import Scenario

Property = Callable[[Lab, Scenario], None]


class Search(NamedTuple):
    shapes: tuple[Shape, ...]
    """The kinds of scenario that strain the rule."""
    run: Callable[[Lab, int], None]


SEARCHES: dict[str, Search] = {}

# Hypothesis changes its defaults in CI, so each is spelled out. Our own reducer shrinks.
_SETTINGS = hypothesis.settings(
    max_examples=10**9,
    phases=[hypothesis.Phase.generate],
    database=None,
    deadline=None,
    derandomize=False,
    report_multiple_bugs=False,
    print_blob=False,
    verbosity=hypothesis.Verbosity.quiet,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def invariant(rule: str, *shapes: Shape) -> Callable[[Property], Callable[[Report], None]]:
    """Make a property the search for `rule`, over scenarios of these shapes."""

    def register(test: Property) -> Callable[[Report], None]:
        def search(lab: Lab, seed: int) -> None:
            @hypothesis.seed(f"{seed} {rule}")
            @_SETTINGS
            @hypothesis.given(st.one_of([scenarios(lab.target, shape) for shape in shapes]))
            def given(scenario: Scenario) -> None:
                test(lab, scenario)

            # The lab has kept the failure, whether or not Hypothesis could repeat it.
            with suppress(AssertionError, hypothesis.errors.Flaky):
                given()

        SEARCHES[rule] = Search(shapes, search)
        verdict = verdict_test(rule)
        verdict.__name__, verdict.__doc__ = test.__name__, test.__doc__
        return verdict

    return register


def verdict_test(rule: str) -> Callable[[Report], None]:
    def verdict(stepcheck_report: Report) -> None:
        result = stepcheck_report.rules[rule]
        if result.failure:
            pytest.fail(result.failure, pytrace=False)
        if result.verdict == "known":
            pytest.xfail(result.remark)
        if result.verdict != "pass":
            pytest.skip(f"{result.verdict}: {result.remark}")

    return verdict
