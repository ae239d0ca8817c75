"""output and refusal."""

from attrs import evolve

from stepcheck import Output
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import A, answer, ask, decodes, prefill, replay, row, say

TWO = ask("a", 3, max_tokens=2)
STOPS = evolve(TWO, stop_token=answer(A)[0])
REJECTED = Output("a", finish="rejected")


def hear(request, *outputs, **config):
    """Sample three tokens, and then report."""
    return replay([request], [prefill(A)], *decodes(A, 2), outputs, **config)


@clause(
    "output",
    "sampled",
    legal=[[say(A, 0, 3)], [say(A, 0, 1), say(A, 1, 1), say(A, 1, 3)]],
    illegal=[
        [Output("a", [answer(A)[0] + 1])],
        [Output("a", A.prompt[-1:])],
        [say(A, 0, 4)],  # right, but not sampled yet
        [say(A, 0, 3), say(A, 0, 3)],
        [Output("b", answer(A)[:1])],
    ],
)
def test_tokens_were_sampled(outputs):
    return hear(A, *outputs)


@clause("output", "sampled", legal=[3], illegal=[2])
def test_a_partial_prefill_gives_no_token(end):
    return replay([A], [row(A, 0, end), say(A, 0, 1)], chunked_prefill=True)


@clause("output", "overrun", legal=[2], illegal=[3])
def test_tokens_end_at_max_tokens(count):
    return hear(TWO, say(A, 0, count))


@clause(
    "output",
    "overrun",
    legal=[[say(A, 0, 1)]],
    illegal=[[say(A, 0, 2)], [say(A, 0, 1), say(A, 1, 2)]],
)
def test_tokens_end_at_the_stop_token(outputs):
    return hear(STOPS, *outputs)


@clause(
    "output",
    "reason",
    legal=[
        (TWO, 2, "length"),
        (STOPS, 1, "stop"),
        (evolve(STOPS, max_tokens=1), 1, "stop"),
        (evolve(STOPS, max_tokens=1), 1, "length"),
        (evolve(TWO, aborts=3), 1, "aborted"),
    ],
    illegal=[
        (TWO, 2, "stop"),
        (TWO, 1, "stop"),
        (STOPS, 0, "stop"),
        (STOPS, 1, "length"),
        (TWO, 1, "aborted"),
        (TWO, 2, "done"),
        (evolve(TWO, stop_token=A.prompt[-1]), 0, "stop"),
    ],
)
def test_the_finish_gives_the_reason(case):
    request, count, finish = case
    return hear(request, say(A, 0, count, finish))


@clause("output", "once", legal=[say(A, 2, 2)], illegal=[say(A, 2, 2, "length"), say(A, 2, 3)])
def test_nothing_follows_the_finish(more):
    return hear(TWO, say(A, 0, 2, "length"), more)


@exercises("output", no=[0], yes=[1])
def test_output_needs_a_token(count):
    return hear(A, say(A, 0, count))


@clause(
    "refusal",
    "rejected",
    legal=[{"max_model_len": 11}, {"num_blocks": 2}, {"max_batch_tokens": 11}],
    illegal=[
        {"max_model_len": 12},
        {"num_blocks": 3},
        {"max_batch_tokens": 12},
        {"max_batch_tokens": 1, "chunked_prefill": True},
    ],
)
def test_only_what_does_not_fit_is_rejected(config):
    return replay([A], [REJECTED], **config)


@clause("refusal", "cut-short", legal=[11], illegal=[12])
def test_only_what_does_not_fit_is_cut_short(length):
    return hear(A, say(A, 0, 3, "length"), max_model_len=length)


@exercises("refusal", no=[4], yes=[5])
def test_refusal_needs_a_request_that_fits(budget):
    return hear(TWO, say(A, 0, 2, "length"), max_batch_tokens=budget)
