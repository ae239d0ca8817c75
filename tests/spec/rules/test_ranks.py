"""dp-lockstep and dp-step-type."""

from attrs import evolve

from stepcheck import Batch
from stepcheck_spec.events import Entered
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import A, ask, decode, prefill, replay, row

FAR = ask("f", rank=1)
PASS_0, PASS_1 = Batch([prefill(A)]), Batch([], 1)
VOTE_0, VOTE_1 = Entered(0, "vote"), Entered(1, "vote")


@clause(
    "dp-lockstep",
    "sequence",
    legal=[[], [PASS_0, PASS_1], [VOTE_1, PASS_1, VOTE_0, PASS_0]],
    illegal=[
        [PASS_0],
        [PASS_0, PASS_1, PASS_1],
        [VOTE_1],
        [VOTE_0, Entered(1, "gather")],
        [VOTE_0, PASS_0, PASS_1, VOTE_1],
    ],
)
def test_ranks_enter_the_same_sequence(step):
    return replay([A], step, ranks=2)


@exercises("dp-lockstep", no=[[prefill(FAR)]], yes=[[]])
def test_lockstep_needs_an_idle_rank(rows):
    return replay([A, FAR], [PASS_0, Batch(rows, 1)], ranks=2)


@clause(
    "dp-step-type",
    "truthful",
    legal=[
        ("decode", decode(A)),
        ("prefill", row(A, 0, 4)),
        ("mixed", decode(A)),
        ("decode", decode(A, drafts=[7])),
        ("decode", row(A, 2, 3)),  # a prompt's last token may be either
        ("prefill", row(A, 2, 3)),
    ],
    illegal=[
        ("prefill", decode(A)),
        ("decode", row(A, 2, 4)),
        ("decode", row(A, 1, 2)),
        ("verify", decode(A)),
    ],
)
def test_a_stated_kind_is_true(case):
    kind, second = case
    steps = [prefill(A)], [Batch([second], kind=kind)]
    return replay([A], *steps, chunked_prefill=True, draft_tokens=1)


@clause("dp-step-type", "truthful", legal=[True], illegal=[False])
def test_with_a_prefix_cache_one_token_may_be_a_prefill(prefix_cache):
    steps = [prefill(A)], [Batch([decode(A)], kind="prefill")]
    return replay([A], *steps, prefix_cache=prefix_cache)


@clause("dp-step-type", "agree", legal=["prefill", None], illegal=["decode", "mixed"])
def test_even_a_placeholder_states_the_same_kind(kind):
    return replay([A], [evolve(PASS_0, kind="prefill"), Batch([], 1, kind)], ranks=2)


@clause("dp-step-type", "agree", legal=[("prefill", "decode")], illegal=[("decode", "prefill")])
def test_kinds_are_compared_batch_by_batch(kinds):
    first = [Batch([prefill(A)], 0, "prefill"), Batch([decode(A)], 0, "decode")]
    return replay([A], first + [Batch([], 1, kind) for kind in kinds], ranks=2)


@clause(
    "dp-step-type",
    "unstated",
    legal=[([], None), ([prefill(FAR)], "mixed")],
    illegal=[([prefill(FAR)], None)],
)
def test_without_kinds_the_rows_agree(case):
    rows, kind = case
    second = [Batch([decode(A)], 0, kind), Batch(rows, 1, kind)]
    return replay([A, FAR], [PASS_0, PASS_1], second, ranks=2)


@exercises("dp-step-type", no=[[A], [A, evolve(FAR, rank=0)]], yes=[[A, FAR]])
def test_step_type_needs_ranks_that_want_different_steps(requests):
    return replay(requests, [PASS_0, PASS_1], [Batch([decode(A)]), PASS_1], ranks=2)


def both_believing(own, other=None, far=None):
    """Rank 0 decodes, while rank 1 prefills three tokens."""
    first = [Batch([prefill(A)], agreed={"round": 0}), Batch([], 1, agreed={"round": 0})]
    rows = [prefill(FAR)] if far is None else far
    second = [
        Batch([decode(A)], agreed=own),
        Batch(rows, 1, agreed=own if other is None else other),
    ]
    return replay([A, FAR], first, second, ranks=2)


@clause(
    "dp-step-type",
    "same-values",
    legal=[{"graph": "full", "sizes": [4, 4]}, {}],
    illegal=[{"graph": "none", "sizes": [4, 4]}, {"graph": "full"}],
)
def test_ranks_hold_the_same_values(other):
    return both_believing({"graph": "full", "sizes": (4, 4)}, other)


@clause(
    "dp-step-type",
    "true-values",
    legal=[
        {"tokens": [1, 3], "padded_tokens": 4, "any_prefill": True},
        {"uniform_tokens": None, "skip_drafts": False},
    ],
    illegal=[
        {"tokens": [3, 1]},
        {"tokens": [1]},
        {"padded_tokens": 2},
        {"any_prefill": False},
        {"uniform_tokens": 1},
        {"skip_drafts": True},
    ],
)
def test_what_ranks_agree_on_is_true(agreed):
    return both_believing(agreed)


@clause("dp-step-type", "true-values", legal=[{"tokens": [1, 5]}], illegal=[{"any_prefill": True}])
def test_a_placeholder_may_be_of_any_size_and_is_no_prefill(agreed):
    return both_believing(agreed, far=[])


@exercises("dp-step-type", no=[{"round": 0}], yes=[{"round": 1}])
def test_values_that_never_change_show_nothing(agreed):
    return both_believing(agreed)
