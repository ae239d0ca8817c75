"""Each rule's own search: a Hypothesis test over the shapes that strain it.

Hypothesis favours extreme and repeated values, so it reaches corners that the seeded generator
seldom does. It only generates here. The suite's own shrinker takes over afterwards, because a
failure may come from any search.
"""

from collections.abc import Sequence
from contextlib import suppress

import hypothesis
from hypothesis import strategies as st

from stepcheck.generators.strategies import of_shape
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.job import Job
from stepcheck_spec.scenario import Scenario

# Hypothesis changes its defaults in CI, so each is spelled out.
_SETTINGS = hypothesis.settings(
    max_examples=10**9,  # The job's allowance ends the search.
    phases=[hypothesis.Phase.generate],
    database=None,
    deadline=None,
    derandomize=False,
    report_multiple_bugs=False,
    print_blob=False,
    verbosity=hypothesis.Verbosity.quiet,
    suppress_health_check=list(hypothesis.HealthCheck),
)


def search_rule(rule: str, shapes: Sequence[Shape], seed: int, job: Job) -> None:
    """It stops once its own rule is broken. A failure of another is kept for that one's verdict."""

    @hypothesis.seed(f"{seed} {rule}")
    @_SETTINGS
    @hypothesis.given(st.one_of([of_shape(job.target, shape) for shape in shapes]))
    def holds(scenario: Scenario) -> None:
        new = job.play(scenario).new
        # A run that accepts must play all that a later run, which knows the failure, will play.
        assert job.accepting or not new or new[0].violation.rule != rule

    # The job has kept the failure, whether or not Hypothesis could repeat it.
    with suppress(AssertionError, hypothesis.errors.Flaky):
        holds()
