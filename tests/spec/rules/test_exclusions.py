"""exclusion-reason."""

from attrs import evolve

from stepcheck import Batch
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import A, B, C, decode, exclude, idle, prefill, replay


def leave_out_b(reason, **config):
    return replay([A, B], [prefill(A), exclude(b=reason)], chunked_prefill=True, **config)


@clause("exclusion-reason", "token-budget", legal=[5], illegal=[6])
def test_the_budget_was_short(budget):
    return leave_out_b("token-budget", max_batch_tokens=budget)


@clause("exclusion-reason", "token-budget", legal=[3], illegal=[4])
def test_the_next_row_shows_how_little_was_needed(budget):
    steps = [prefill(B)], [prefill(A), exclude(b="token-budget")], [decode(B)]
    return replay([A, B], *steps, max_batch_tokens=budget, chunked_prefill=True)


@clause("exclusion-reason", "request-limit", legal=[1, 2], illegal=[3])
def test_the_seats_were_taken(limit):
    return leave_out_b("request-limit", max_batch_requests=limit)


@clause("exclusion-reason", "cache-capacity", legal=[7], illegal=[8])
def test_the_pool_was_short(blocks):
    return leave_out_b("cache-capacity", num_blocks=blocks)


@clause(
    "exclusion-reason",
    "step-type",
    legal=[Batch([decode(A)]), Batch([], kind="decode")],
    illegal=[Batch([prefill(C)]), Batch([], kind="prefill")],
)
def test_the_rank_ran_the_other_kind(batch):
    return replay([A, B, C], [prefill(A)], [batch, exclude(b="step-type")])


@clause(
    "exclusion-reason",
    "queued",
    legal=[{"c": "watermark"}],
    illegal=[{}, {"c": "queued"}],
)
def test_something_heads_the_queue(others):
    return replay([A, B, C], [prefill(A), exclude(b="queued", **others)])


@clause("exclusion-reason", "in-flight", legal=[(1, 1), (2, 2)], illegal=[(1, 0), (3, 2)])
def test_a_row_was_in_flight(case):
    steps, overlap = case
    return replay([A], [prefill(A)], *idle(steps - 1), [exclude(a="in-flight")], overlap=overlap)


@clause("exclusion-reason", "in-flight", legal=["a"], illegal=["b", "z"])
def test_what_never_ran_is_not_in_flight(name):
    steps = [prefill(A)], [exclude(**{name: "in-flight"})]
    return replay([A, evolve(B, arrives=1)], *steps, overlap=2)


@exercises("exclusion-reason", no=["watermark"], yes=["request-limit"])
def test_only_known_reasons_are_checked(reason):
    return leave_out_b(reason, max_batch_requests=1)
