"""Which rule a run is charged to, and what a waiver changes."""

import pytest
from attrs import evolve

from stepcheck import AdapterError, Batch, Output
from tests.spec.rules.cases import charge
from tests.spec.rules.script import (
    PATIENCE,
    A,
    B,
    ask,
    exclude,
    free,
    idle,
    prefill,
    replay,
    row,
    say,
)

BATCH_RULES = ["batch-shape", "token-budget", "request-limit", "cache-capacity", "kv-integrity"]
STEP_RULES = ["cache-capacity", "dp-lockstep", "output", "refusal", "exclusion-reason"]


@pytest.mark.parametrize("waived", range(len(BATCH_RULES)))
def test_a_batch_is_charged_to_the_first_rule_not_waived(waived):
    rows = [prefill(A, drafts=[7], blocks=[0]), prefill(B, blocks=[0, 1])]
    limits = {"max_batch_tokens": 4, "max_batch_requests": 1, "num_blocks": 1}
    outcome = replay([A, B], rows, waivers=BATCH_RULES[:waived], **limits)
    assert outcome.violation.rule == BATCH_RULES[waived]
    assert outcome.waived == set(BATCH_RULES[:waived])


@pytest.mark.parametrize("waived", range(len(STEP_RULES)))
def test_a_step_is_charged_to_the_first_rule_not_waived(waived):
    outputs = [Output("a", [7]), Output("b", finish="rejected")]
    step = [Batch([]), *outputs, evolve(exclude(a="queued"), free_blocks=[99, 99])]
    outcome = replay([A, B], step, waivers=STEP_RULES[:waived], ranks=2)
    assert outcome.violation.rule == STEP_RULES[waived]
    assert outcome.waived == set(STEP_RULES[:waived])


def test_an_earlier_event_beats_an_earlier_rule():
    outcome = replay([A], [], [Output("a", [7])], [prefill(B)])
    assert (outcome.violation.rule, outcome.violation.step) == ("output", 1)


def test_a_broken_rule_beats_the_crash_that_follows_it():
    outcome = replay([A], [Batch([row(A, 1, 3)]), ValueError()])
    assert charge(outcome) == ("kv-integrity", "unwritten")


def test_a_core_rule_beats_a_policy():
    outcome = replay([A, B], [prefill(B), free(-1)], promises=["fcfs"])
    assert charge(outcome) == ("cache-capacity", "free-blocks")


def test_a_run_goes_on_after_a_waived_rule():
    steps = [prefill(A), prefill(B)], [Output("a", [7])]
    outcome = replay([A, B], *steps, max_batch_requests=1, waivers=["request-limit"])
    assert charge(outcome) == ("output", "sampled")
    assert outcome.waived == {"request-limit"}


def test_a_waived_rule_that_holds_is_not_listed():
    outcome = replay([A], [prefill(A)], waivers=["request-limit"])
    assert (outcome.violation, outcome.waived) == (None, set())


BRIEF = ask("a", max_tokens=1)


@pytest.mark.parametrize(
    ("rule", "steps"),
    [
        ("progress", idle(PATIENCE)),
        ("reclaim", [[prefill(BRIEF), say(BRIEF, 0, 1, "length")], [prefill(BRIEF)]]),
        ("no-crash", [[ValueError()]]),
    ],
)
def test_some_waived_rules_end_the_run(rule, steps):
    outcome = replay([BRIEF], *steps, [prefill(B)], waivers=[rule])
    assert (outcome.violation, outcome.waived) == (None, {rule})


def test_an_adapter_error_is_no_verdict():
    with pytest.raises(AdapterError, match="drifted"):
        replay([A], [AdapterError("the API has drifted")])
