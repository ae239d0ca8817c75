"""The promises that hold under pressure."""

from attrs import evolve

from stepcheck import Counters, Step
from stepcheck.scenarios.model import DRAFT_ACCEPTANCE, _propose
from stepcheck_spec import digests
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import A, B, answer, ask, decode, prefill, replay, row, say

SHORT = ask("s", max_tokens=2)


def proposed(request, nth, count=2):
    """The drafts that the model proposes along with its n-th token."""
    known = request.prompt + answer(request)[:nth]
    digest = digests.of_prompt(None, known)[-1]
    return _propose(digest, len(known), answer(request)[nth], count, DRAFT_ACCEPTANCE)


@clause("no-needless-row", "sure", legal=[3], illegal=[2])
def test_no_row_follows_the_last_result(max_tokens):
    s = evolve(SHORT, max_tokens=max_tokens)
    steps = [prefill(s)], [decode(s), say(s, 0, 1)], [decode(s, 1)]
    return replay([s], *steps, overlap=1, promises="no-needless-row")


def test_nobody_can_count_on_a_draft_in_flight():
    s = evolve(SHORT, max_tokens=3)
    steps = [prefill(s)], [decode(s, drafts=answer(s)[1:2]), say(s, 0, 1)], [decode(s, 2)]
    outcome = replay([s], *steps, overlap=1, draft_tokens=1, promises="no-needless-row")
    assert outcome.violation is None


@exercises("no-needless-row", no=[9], yes=[1])
def test_a_needless_row_needs_a_last_result_in_flight(max_tokens):
    s = evolve(SHORT, max_tokens=max_tokens)
    return replay([s], [prefill(s)], overlap=1, promises="no-needless-row")


@clause(
    "no-skipped-request",
    "skipped",
    legal=[
        ({"max_batch_requests": 1}, decode(A)),
        ({"max_batch_tokens": 3, "draft_tokens": 2}, decode(A)),
        ({}, row(A, 0, 4)),  # it had been preempted
        ({}, decode(A, blocks=[9700, 9701])),  # it needed a block
    ],
    illegal=[({}, decode(A))],
)
def test_a_decode_with_room_runs(case):
    config, next_row = case
    steps = [prefill(A), say(A, 0, 1)], [prefill(ask("b", 1))], [next_row]
    return replay([A, ask("b", 1)], *steps, promises="no-skipped-request", **config)


@exercises("no-skipped-request", no=[32], yes=[4])
def test_a_skip_needs_pressure(blocks):
    return replay(
        [A, B], [prefill(A), prefill(B)], num_blocks=blocks, promises="no-skipped-request"
    )


@clause(
    "no-stale-drafts",
    "stale",
    legal=[proposed(A, 0), proposed(A, 0)[:1], (-1, 0)],
    illegal=[(proposed(A, 0)[0], 7), (7,)],
)
def test_drafts_are_those_proposed(drafts):
    steps = [prefill(A)], [decode(A, drafts=drafts)]
    return replay([A], *steps, draft_tokens=2, promises="no-stale-drafts")


@exercises("no-stale-drafts", no=[(), (-1,)], yes=[proposed(A, 0)])
def test_padding_is_no_trial_of_drafts(drafts):
    steps = [prefill(A)], [decode(A, drafts=drafts)]
    return replay([A], *steps, draft_tokens=2, promises="no-stale-drafts")


@clause("table-width", "wide", legal=[3], illegal=[4])
def test_a_table_ends_with_the_model(width):
    step = [prefill(A, blocks=range(width))]
    return replay([A], step, max_model_len=12, promises="table-width")


@exercises("table-width", no=[2], yes=[3])
def test_width_needs_a_full_table(width):
    return replay([A], [prefill(A, blocks=range(width))], max_model_len=12, promises="table-width")


@clause("no-token-after-abort", "token", legal=[0], illegal=[1])
def test_a_token_in_flight_is_dropped(tokens):
    a = evolve(A, aborts=1)
    steps = [prefill(a)], [say(a, 0, tokens, "aborted")]
    return replay([a, B], *steps, overlap=1, promises="no-token-after-abort")


@exercises("no-token-after-abort", no=[2], yes=[3])
def test_an_abort_in_mid_prompt_has_no_token(end):
    steps = [row(A, 0, end)], []
    requests = [evolve(A, aborts=1), B]
    return replay(requests, *steps, chunked_prefill=True, promises="no-token-after-abort")


LONG = ask("l", 9, max_tokens=1)
AGAIN = evolve(LONG, id="m", arrives=1)


def counted(**gains):
    return Step(counters=Counters(**gains))


@clause(
    "true-counters",
    "prefix",
    legal=[{"prefix_hits": 8, "prefix_queries": 18}, {}],
    illegal=[{"prefix_hits": 9}, {"prefix_hits": 4}, {"prefix_queries": 9}],
)
def test_hits_are_counted_once(gains):
    hit = row(AGAIN, 8, 9, blocks=[*prefill(LONG).blocks[:2], 0])
    steps = [prefill(LONG), say(LONG, 0, 1, "length")], [hit, say(AGAIN, 0, 1, "length")]
    steps[1].append(counted(**gains))
    return replay([LONG, AGAIN], *steps, prefix_cache=True, promises="true-counters")


@clause("true-counters", "preemptions", legal=[1], illegal=[0, 2])
def test_preemptions_are_counted(number):
    last = [row(SHORT, 0, 4), say(SHORT, 1, 2, "length"), counted(preemptions=number)]
    return replay([SHORT], [prefill(SHORT), say(SHORT, 0, 1)], [], last, promises="true-counters")


@clause("true-counters", "drafts", legal=[(2, 1)], illegal=[(2, 2), (2, 0), (1, 1), (3, 1)])
def test_drafts_are_counted(gains):
    s = evolve(SHORT, max_tokens=3)
    last = [decode(s, drafts=[answer(s)[1], 7]), say(s, 1, 3, "length")]
    last.append(counted(drafted=gains[0], accepted=gains[1]))
    return replay([s], [prefill(s), say(s, 0, 1)], last, draft_tokens=2, promises="true-counters")


@exercises("true-counters", no=[{}, {"prefix_hits": 0}], yes=[{"prefix_queries": 9}])
def test_a_counter_at_zero_shows_nothing(gains):
    step = [prefill(LONG), say(LONG, 0, 1, "length"), counted(**gains)]
    return replay([LONG], step, prefix_cache=True, promises="true-counters")


def reuse(*steps, first=LONG, **config):
    requests = [first, B, evolve(AGAIN, arrives=len(steps) - 1)]
    on = {"prefix_cache": True, "chunked_prefill": True, "promises": "no-lost-hit"}
    return replay(requests, *steps, **on, **config)


def again(start, blocks=(0, 1, 2)):
    return [row(AGAIN, start, 9, blocks=blocks)]


FILLS = [row(LONG, 0, 8, blocks=[0, 1])]


@clause(
    "no-lost-hit",
    "hit",
    legal=[(FILLS, again(8)), (FILLS, [prefill(B, blocks=[1])], again(4, [0, 2, 1]))],
    illegal=[(FILLS, again(4, [0, 2, 1])), (FILLS, [prefill(B, blocks=[1])], again(0, [2, 0, 1]))],
)
def test_what_an_aborted_prompt_left_is_reused_until_it_is_evicted(steps):
    return reuse(
        [*steps[0], prefill(B, blocks=[2])], *steps[1:], first=evolve(LONG, aborts=1), num_blocks=3
    )


@clause("no-lost-hit", "evicted", legal=[2], illegal=[1])
def test_an_empty_block_goes_before_a_cached_one(block):
    return reuse(FILLS, [prefill(B, blocks=[block])], first=evolve(LONG, aborts=1))


@clause("no-lost-hit", "evicted", legal=[2], illegal=[1])
def test_a_block_that_was_left_unfilled_goes_before_a_cached_one(block):
    served = [prefill(LONG, blocks=[0, 1, 2]), say(LONG, 0, 1, "length")]
    return reuse(served, [prefill(B, blocks=[block])], num_blocks=3)


@exercises("no-lost-hit", no=[([], again(0))], yes=[(FILLS, again(8))])
def test_a_lost_hit_needs_something_cached(steps):
    return reuse(*steps)
