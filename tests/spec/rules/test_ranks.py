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
