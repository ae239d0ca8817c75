"""The conformance suite: one Hypothesis test per rule, over scenarios that strain that rule.

To run it in your own repository, put `from stepcheck.suite import *` in a test file.
"""

import pytest

from stepcheck.report.verdicts import Report
from stepcheck.scenarios.shapes import Load, Room, Shape
from stepcheck.search.harness import Lab
from stepcheck.search.properties import invariant
from stepcheck_spec.profile import Feature
from stepcheck_spec.scenario import Scenario

TIGHT, AMPLE = Room.TIGHT, Room.AMPLE


# The four headline invariants.


@invariant(
    "token-budget",
    Shape(budget=TIGHT, seats=AMPLE),
    Shape(budget=TIGHT, on=[Feature.CHUNKED_PREFILL, Feature.DRAFTS]),
)
def test_token_budget(lab: Lab, scenario: Scenario) -> None:
    """More is ready than the budget holds: prompts to split, and decodes that carry drafts."""
    lab.assert_holds("token-budget", scenario)


@invariant(
    "cache-capacity",
    Shape(pool=TIGHT, seats=AMPLE),
    Shape(pool=TIGHT, budget=AMPLE, off=[Feature.PREFIX_CACHE]),
)
def test_cache_capacity(lab: Lab, scenario: Scenario) -> None:
    """Seats and budget let in more than the pool can hold."""
    lab.assert_holds("cache-capacity", scenario)


@invariant(
    "reclaim",
    Shape(pool=TIGHT, on=[Feature.ABORT, Feature.CHUNKED_PREFILL]),
    Shape(on=[Feature.ABORT, Feature.STOP_TOKEN, Feature.OVERLAP]),
    Shape(load=Load.PATIENT, on=[Feature.ABORT]),
)
def test_reclaim(lab: Lab, scenario: Scenario) -> None:
    """Requests end in every way and in every state: waiting, mid-prompt, preempted, in flight."""
    lab.assert_holds("reclaim", scenario)


@invariant(
    "dp-step-type",
    Shape(on=[Feature.DATA_PARALLEL], off=[Feature.PREFIX_CACHE]),
    Shape(pool=TIGHT, on=[Feature.DATA_PARALLEL]),
)
def test_dp_step_type(lab: Lab, scenario: Scenario) -> None:
    """Ranks want different things: one has a prompt, one decodes, one has no room."""
    lab.assert_holds("dp-step-type", scenario)


# The other core rules. A scheduler that did nothing would pass the four above.


@invariant("dp-lockstep", Shape(load=Load.TINY, on=[Feature.DATA_PARALLEL]))
def test_dp_lockstep(lab: Lab, scenario: Scenario) -> None:
    """With so few requests, some rank is idle while another works."""
    lab.assert_holds("dp-lockstep", scenario)


@invariant(
    "batch-shape",
    Shape(on=[Feature.DRAFTS, Feature.OVERLAP]),
    Shape(pool=TIGHT, on=[Feature.PREFIX_CACHE]),
)
def test_batch_shape(lab: Lab, scenario: Scenario) -> None:
    """Positions are hardest to get right after a rollback, a preemption or a hit."""
    lab.assert_holds("batch-shape", scenario)


@invariant(
    "request-limit",
    Shape(seats=TIGHT, budget=AMPLE, pool=AMPLE),
    Shape(seats=TIGHT, on=[Feature.CHUNKED_PREFILL]),
)
def test_request_limit(lab: Lab, scenario: Scenario) -> None:
    """Only the seats hold requests back."""
    lab.assert_holds("request-limit", scenario)


@invariant(
    "kv-integrity",
    Shape(pool=TIGHT, on=[Feature.PREFIX_CACHE, Feature.CHUNKED_PREFILL]),
    Shape(on=[Feature.PREFIX_CACHE, Feature.NAMESPACE, Feature.CACHE_RESET]),
)
def test_kv_integrity(lab: Lab, scenario: Scenario) -> None:
    """Blocks are shared, evicted and reused, across namespaces and resets."""
    lab.assert_holds("kv-integrity", scenario)


@invariant(
    "output",
    Shape(on=[Feature.STOP_TOKEN]),
    Shape(on=[Feature.STOP_TOKEN, Feature.DRAFTS, Feature.OVERLAP]),
)
def test_output(lab: Lab, scenario: Scenario) -> None:
    """The model runs past the end, by a draft or by a batch in flight."""
    lab.assert_holds("output", scenario)


@invariant("refusal", Shape(pool=TIGHT, on=[Feature.OVERSIZE]))
def test_refusal(lab: Lab, scenario: Scenario) -> None:
    """Requests lie on both sides of the largest that fits."""
    lab.assert_holds("refusal", scenario)


@invariant("progress", Shape(pool=TIGHT, budget=TIGHT))
def test_progress(lab: Lab, scenario: Scenario) -> None:
    """Everything is short at once, so requests wait for one another."""
    lab.assert_holds("progress", scenario)


@invariant(
    "continuous-admission",
    Shape(
        load=Load.PATIENT,
        budget=AMPLE,
        seats=AMPLE,
        pool=AMPLE,
        off=[Feature.ABORT, Feature.STOP_TOKEN, Feature.DRAFTS],
    ),
)
def test_continuous_admission(lab: Lab, scenario: Scenario) -> None:
    """A request arrives, with room to spare, while another has long to decode."""
    lab.assert_holds("continuous-admission", scenario)


@invariant(
    "exclusion-reason",
    Shape(budget=TIGHT, pool=AMPLE),
    Shape(seats=TIGHT, pool=AMPLE),
    Shape(pool=TIGHT, seats=AMPLE, budget=AMPLE),
)
def test_exclusion_reason(lab: Lab, scenario: Scenario) -> None:
    """One limit binds at a time, so that blaming another can be refuted."""
    lab.assert_holds("exclusion-reason", scenario)


@invariant("no-crash", Shape(), Shape(load=Load.TINY, on=list(Feature)))
def test_no_crash(lab: Lab, scenario: Scenario) -> None:
    """Anything goes, and then everything at once."""
    lab.assert_holds("no-crash", scenario)


# Policy rules, for an engine that promises them.


@invariant("single-phase", Shape(seats=AMPLE, off=[Feature.PREFIX_CACHE]))
def test_single_phase(lab: Lab, scenario: Scenario) -> None:
    """Prompts arrive while others decode."""
    lab.assert_holds("single-phase", scenario)


@invariant("fcfs", Shape(seats=TIGHT, off=[Feature.PRIORITY]), Shape(pool=TIGHT))
def test_fcfs(lab: Lab, scenario: Scenario) -> None:
    """A queue forms, in which a small request could slip past a large one."""
    lab.assert_holds("fcfs", scenario)


@invariant("priority-order", Shape(seats=TIGHT, on=[Feature.PRIORITY]))
def test_priority_order(lab: Lab, scenario: Scenario) -> None:
    """A queue forms, of mixed urgency."""
    lab.assert_holds("priority-order", scenario)


@invariant(
    "decode-first",
    Shape(budget=TIGHT, pool=AMPLE, on=[Feature.CHUNKED_PREFILL], off=[Feature.PREFIX_CACHE]),
)
def test_decode_first(lab: Lab, scenario: Scenario) -> None:
    """Long prompts compete with decodes for the budget."""
    lab.assert_holds("decode-first", scenario)


@invariant("work-conserving", Shape(seats=AMPLE, pool=AMPLE))
def test_work_conserving(lab: Lab, scenario: Scenario) -> None:
    """Nothing but the budget is an excuse to wait."""
    lab.assert_holds("work-conserving", scenario)


@invariant(
    "bounded-wait",
    Shape(load=Load.STREAM, seats=TIGHT, off=[Feature.DATA_PARALLEL]),
    Shape(load=Load.STREAM, pool=TIGHT, off=[Feature.DATA_PARALLEL, Feature.ABORT]),
)
def test_bounded_wait(lab: Lab, scenario: Scenario) -> None:
    """Small requests keep arriving behind a large one, which waits or has been preempted."""
    lab.assert_holds("bounded-wait", scenario)


@invariant("prefix-reuse", Shape(pool=AMPLE, on=[Feature.PREFIX_CACHE], off=[Feature.CACHE_RESET]))
def test_prefix_reuse(lab: Lab, scenario: Scenario) -> None:
    """Prompts repeat, and nothing has to be evicted."""
    lab.assert_holds("prefix-reuse", scenario)


# A project's own rules. Every scenario of the searches above meets them too.

STEPCHECK_OWN_RULES = None
"""In its place, the plugin collects a test for each rule that pyproject.toml lists."""


# The baseline, for a repository that has one.


def test_baseline(stepcheck_report: Report) -> None:
    """The engine has dropped no feature, which would pass by being checked less."""
    if not stepcheck_report.evidence.baseline:
        pytest.skip("there is no baseline; --stepcheck-accept=REASON writes one")
    if drift := stepcheck_report.drift():
        pytest.fail(drift, pytrace=False)
