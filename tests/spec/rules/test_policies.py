"""The rules that an engine may promise."""

from attrs import evolve

from stepcheck import Batch
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import PATIENCE, A, B, C, ask, decode, prefill, replay, row, say

MIXED = [decode(A), prefill(B)]


@clause(
    "single-phase",
    "unmixed",
    legal=[[Batch([decode(A)]), Batch([prefill(B)])], [row(A, 0, 4), prefill(B)]],
    illegal=[MIXED],
)
def test_a_batch_has_one_phase(step):
    return replay([A, B], [prefill(A)], step, promises=["single-phase"])


@clause("single-phase", "unmixed", legal=[[], ["fcfs"]], illegal=[["single-phase"]])
def test_a_policy_binds_only_if_promised(promises):
    return replay([A, B], [prefill(A)], MIXED, promises=promises)


@exercises("single-phase", no=[decode(A)], yes=[prefill(B)])
def test_single_phase_needs_a_prefill_beside_a_decoder(second):
    return replay([A, B], [prefill(A)], [second], promises=["single-phase"])


@clause("fcfs", "order", legal=[[A], [B, A]], illegal=[[B], [A, C]])
def test_requests_start_in_order(started):
    return replay([A, B, C], list(map(prefill, started)), promises=["fcfs"])


@clause("fcfs", "order", legal=[evolve(A, priority=1), evolve(A, max_tokens=99)], illegal=[A])
def test_the_less_urgent_and_the_oversize_may_be_passed(first):
    return replay([first, B], [prefill(B)], promises=["fcfs"], priority=True)


@exercises("fcfs", no=[[A, B]], yes=[[A]])
def test_fcfs_needs_a_request_left_waiting(started):
    return replay([A, B], list(map(prefill, started)), promises=["fcfs"])


def start_a_before_b(priority_of_b, **config):
    requests = [evolve(A, priority=1), evolve(B, priority=priority_of_b)]
    return replay(requests, [prefill(A)], promises=["priority-order"], **config)


@clause("priority-order", "order", legal=[1, 2], illegal=[0])
def test_the_urgent_start_first(priority):
    return start_a_before_b(priority, priority=True)


@clause(
    "priority-order",
    "order",
    legal=[{"priority": False}, {"priority": True, "overlap": 1}],
    illegal=[{"priority": True}],
)
def test_urgency_counts_once_it_is_on_and_could_be_seen(config):
    return start_a_before_b(0, **config)


@exercises("priority-order", no=[1], yes=[2])
def test_priority_order_needs_two_priorities(priority):
    return start_a_before_b(priority, priority=True)


@clause(
    "decode-first",
    "displaced",
    legal=[{"num_blocks": 7}, {"overlap": 1}],
    illegal=[{"num_blocks": 8}, {"max_batch_requests": 1}],
)
def test_a_prefill_displaces_no_decode(config):
    steps = [prefill(A)], [prefill(B)], [decode(A), decode(B)][: config.get("max_batch_requests")]
    return replay([A, B], *steps, promises=["decode-first"], **config)


@clause("decode-first", "displaced", legal=[row(A, 0, 4)], illegal=[decode(A)])
def test_a_preempted_request_was_not_displaced(third):
    return replay([A, B], [prefill(A)], [prefill(B)], [third], promises=["decode-first"])


@exercises("decode-first", no=[[decode(A)]], yes=[MIXED])
def test_decode_first_needs_both_phases(step):
    return replay([A, B], [prefill(A)], step, promises=["decode-first"])


@clause(
    "work-conserving",
    "idle",
    legal=[
        {"max_batch_requests": 1},
        {"num_blocks": 7},
        {"max_batch_tokens": 3, "chunked_prefill": True},
        {"overlap": 1},
    ],
    illegal=[
        {"max_batch_requests": 2},
        {"num_blocks": 8},
        {"max_batch_tokens": 4, "chunked_prefill": True},
    ],
)
def test_nothing_waits_while_there_is_room(config):
    return replay([A, B], [prefill(A)], promises=["work-conserving"], **config)


@exercises("work-conserving", no=[[A]], yes=[[A, B]])
def test_work_conserving_needs_two_requests(requests):
    return replay(requests, list(map(prefill, requests)), promises=["work-conserving"])


def stream(count, priority=0, victim_arrives_last=False):
    """Serve short requests one by one, while `A` waits."""
    others = [ask(name, max_tokens=1, priority=priority) for name in "bcdefgh"[:count]]
    steps = [[prefill(other), say(other, 0, 1, "length")] for other in others]
    requests = [*others, A] if victim_arrives_last else [A, *others]
    return replay(requests, *steps, promises=["bounded-wait"], priority=True)


@clause("bounded-wait", "overtaken", legal=[PATIENCE], illegal=[PATIENCE + 1])
def test_a_request_is_overtaken_only_so_often(count):
    return stream(count)


@clause("bounded-wait", "overtaken", legal=[-1], illegal=[0, 1])
def test_the_more_urgent_may_always_overtake(priority):
    return stream(PATIENCE + 1, priority)


@exercises("bounded-wait", no=[PATIENCE], yes=[PATIENCE + 1])
def test_bounded_wait_needs_a_long_queue(count):
    return stream(count, victim_arrives_last=True)


FIRST = ask("a", 9, max_tokens=1)
AGAIN = evolve(FIRST, id="b", arrives=1)


def repeat(start, second=AGAIN, **config):
    """Serve a prompt of two blocks and a token, and then start another from `start`."""
    served = [prefill(FIRST, blocks=[0, 1, 2]), say(FIRST, 0, 1, "length")]
    again = [row(second, start, len(second.prompt), blocks=[0, 1, 2])]
    config = {"prefix_cache": True, **config}
    return replay([FIRST, second], served, again, promises=["prefix-reuse"], **config)


@clause("prefix-reuse", "hit", legal=[8], illegal=[7, 4, 0])
def test_shared_blocks_are_skipped(start):
    return repeat(start)


@clause("prefix-reuse", "hit", legal=[4], illegal=[3])
def test_the_last_tokens_block_may_be_computed_again(start):
    return repeat(start, evolve(AGAIN, prompt=FIRST.prompt[:8]))


@clause(
    "prefix-reuse",
    "hit",
    legal=[
        {"num_blocks": 5},
        {"prefix_cache": False},
        {"resets": [1]},
        {"second": evolve(AGAIN, namespace="other")},
        {"second": evolve(AGAIN, arrives=0)},
    ],
    illegal=[{"num_blocks": 6}],
)
def test_a_miss_may_have_an_excuse(circumstances):
    return repeat(0, **circumstances)


@exercises("prefix-reuse", no=[(0, ask("b", 9, 1, arrives=1))], yes=[(8, AGAIN)])
def test_prefix_reuse_needs_a_shared_prefix(case):
    return repeat(*case)
