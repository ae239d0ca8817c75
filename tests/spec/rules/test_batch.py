"""batch-shape, token-budget and request-limit."""

from attrs import evolve

from stepcheck import Batch
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import A, B, C, answer, ask, decode, prefill, replay, row


@clause("batch-shape", "request", legal=[[A, B]], illegal=[[A], [A, evolve(B, arrives=1)]])
def test_a_row_names_a_submitted_request(requests):
    return replay(requests, [prefill(B)])


@clause("batch-shape", "request", legal=[1], illegal=[0, 2, -1])
def test_a_row_runs_on_its_own_rank(rank):
    return replay([evolve(A, rank=1)], [Batch([prefill(A)], rank), Batch([], 0)], ranks=2)


@clause("batch-shape", "once", legal=[B], illegal=[A])
def test_one_row_per_request(second):
    return replay([A, B], [prefill(A), prefill(second)])


@clause(
    "batch-shape",
    "empty",
    legal=[decode(A, drafts=[7])],
    illegal=[decode(A, tokens=()), decode(A, num_drafts=1)],
)
def test_a_row_has_a_token_that_is_no_draft(second):
    return replay([A], [prefill(A)], [second], draft_tokens=1)


@clause(
    "batch-shape",
    "tokens",
    legal=[decode(A), row(A, 0, 4)],
    illegal=[
        decode(A, tokens=[answer(A)[0] + 1]),
        row(A, 0, 4, tokens=[*B.prompt, answer(A)[0]]),
        row(A, 3, 5),  # right, but not sampled yet
        evolve(row(A, 0, 4), start=-1),
    ],
)
def test_tokens_are_the_requests_own(second):
    return replay([A], [prefill(A)], [second], chunked_prefill=True)


@clause(
    "batch-shape",
    "drafts",
    legal=[prefill(A, drafts=[-1, 2**70])],
    illegal=[prefill(A, drafts=[7, 7, 7]), prefill(A, num_drafts=-1)],
)
def test_number_of_drafts(first):
    return replay([A], [first], draft_tokens=2)


@clause("batch-shape", "model-length", legal=[2], illegal=[3])
def test_drafts_end_within_the_model_length(drafts):
    request = ask("a", 3, max_tokens=2)
    return replay([request], [prefill(A, drafts=[7] * drafts)], draft_tokens=3, max_model_len=5)


@clause("batch-shape", "whole-prompt", legal=[(3, False), (2, True)], illegal=[(2, False)])
def test_only_chunked_prefill_stops_short(case):
    end, chunked = case
    return replay([A], [row(A, 0, end, drafts=[7])], chunked_prefill=chunked, draft_tokens=1)


@exercises("batch-shape", no=[[]], yes=[[prefill(A)]])
def test_batch_shape_needs_a_row(rows):
    return replay([A], [Batch(rows)])


@clause("token-budget", "budget", legal=[7], illegal=[6])
def test_the_budget_counts_all_rows_and_drafts(budget):
    rows = [prefill(A), prefill(B, drafts=[7])]
    return replay([A, B], rows, max_batch_tokens=budget, draft_tokens=1, chunked_prefill=True)


@clause("token-budget", "budget", legal=[[[A], [B]]], illegal=[[[A, B]]])
def test_the_budget_is_per_batch_not_per_step(groups):
    batches = [Batch(map(prefill, group)) for group in groups]
    return replay([A, B], batches, max_batch_tokens=3, chunked_prefill=True)


@exercises("token-budget", no=[6], yes=[5])
def test_the_budget_needs_more_work_than_it_holds(budget):
    return replay([A, B], [prefill(A)], max_batch_tokens=budget, chunked_prefill=True)


@clause("request-limit", "limit", legal=[3], illegal=[2])
def test_request_limit(limit):
    return replay([A, B, C], [prefill(A), prefill(B), prefill(C)], max_batch_requests=limit)


@exercises("request-limit", no=[2], yes=[1])
def test_the_limit_needs_more_requests_than_seats(limit):
    return replay([A, B], [prefill(A)], max_batch_requests=limit)
