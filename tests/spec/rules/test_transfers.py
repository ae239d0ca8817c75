"""What moving KV adds to the rules. In most cases `A`'s first block goes to the host and back."""

from attrs import evolve

from stepcheck import Batch, Output, Transfer
from stepcheck_spec.features.transfers.notices import Synced
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import PATIENCE, Poll, ask, free, idle, prefill, replay, row, say

A, B = ask("a", 5), ask("b", 4)
WRITTEN = [Batch([row(A, 0, 4, blocks=[0])])]
STORE = Transfer(0, "host", [(0, 7)], after_batches=True, may_fail=True)
LOAD = Transfer("host", 0, [(7, 1)], after_batches=True, may_fail=True)
STORED = [*WRITTEN, STORE, Poll(0)]
MESSAGE = Transfer(0, "host", may_fail=True)
TOLD = say(A, 0, 1)


def goes_on(block=1):
    return Batch([row(A, 4, 5, blocks=[block, 2])])


def overwrites(block):
    return Batch([prefill(B, blocks=[block])])


def run(*steps, requests=(A, B), **config):
    return replay(requests, *steps, **{"chunked_prefill": True, "host_blocks": 8, **config})


def apart(*steps, request=A, **config):
    """Rank 0 only prefills."""
    requests = [evolve(request, rank=1, prefill_rank=config.pop("by_way_of", 0))]
    return run(*steps, requests=requests, host_blocks=0, ranks=2, prefill_ranks=1, **config)


@clause("cache-capacity", "address", legal=[0], illegal=[8])
def test_no_row_hides_its_addresses_while_kv_moves(host_blocks):
    return run([prefill(A, blocks=None)], host_blocks=host_blocks)


@clause(
    "kv-integrity",
    "unwritten",
    legal=[LOAD, evolve(LOAD, blocks=(), slots=[(28 + at, 4 + at) for at in range(4)])],
    illegal=[
        evolve(LOAD, blocks=[(6, 1)]),
        evolve(LOAD, source="disk"),
        evolve(LOAD, blocks=(), slots=[(28 + at, 4 + at) for at in range(3)]),
    ],
)
def test_kv_is_followed_through_transfers(load):
    return run(STORED, [load, Poll(1), goes_on(), TOLD])


@clause("kv-integrity", "foreign", legal=[3], illegal=[0])
def test_a_store_of_a_block_that_was_reused_brings_foreign_kv(block):
    return run([*WRITTEN, overwrites(block), STORE, Poll(0)], [LOAD, Poll(1), goes_on()])


@clause("kv-integrity", "clash", legal=[1], illegal=[0])
def test_rows_still_clash(block):
    return run([row(A, 0, 4, blocks=[0]), prefill(B, blocks=[block])])


@clause("kv-integrity", "unwritten", legal=[[]], illegal=[[1], [2]])
def test_a_reset_voids_the_host_and_what_is_in_flight(resets):
    return run(STORED, [LOAD], [Poll(1), goes_on()], resets=resets)


@clause("kv-integrity", "spoiled", legal=[[Poll(1, wait=True)]], illegal=[[], [Poll(1)]])
def test_a_row_waits_for_its_load(polls):
    return run(STORED, [LOAD, *polls, goes_on(), TOLD], delays=[0, 1])


@clause("kv-integrity", "spoiled", legal=[[]], illegal=[[0], [1]])
def test_no_token_rests_on_a_failed_transfer(failures):
    return run(STORED, [LOAD, Poll(1), goes_on(), TOLD], failures=failures)


@clause("kv-integrity", "spoiled", legal=[[], [prefill(A, blocks=[1, 2]), TOLD]], illegal=[[TOLD]])
def test_a_spoiled_result_may_be_dropped_and_computed_again(later):
    return run(STORED, [LOAD, Poll(1), goes_on()], later, failures=[1])


@clause("kv-integrity", "spoiled", legal=[4], illegal=[8])
def test_what_a_row_wrote_over_spoiled_kv_is_spoiled(start):
    a = ask("a", 9)
    over_a_failed_load = [LOAD, Poll(1), row(a, 4, 8, blocks=[1, 2])]
    again = [row(a, start, 9, blocks=[0, 2, 3]), say(a, 0, 1)]
    return run(STORED, over_a_failed_load, again, requests=[a], failures=[1])


@clause("kv-integrity", "spoiled", legal=[overwrites(3), *WRITTEN], illegal=[overwrites(0)])
def test_a_source_keeps_its_value_until_the_store_has_ended(meanwhile):
    return run([*WRITTEN, STORE, meanwhile, Poll(0)], [LOAD, Poll(1), goes_on(), TOLD])


@clause("kv-integrity", "spoiled", legal=[3], illegal=[1])
def test_a_late_load_spoils_the_block_s_next_owner(block):
    reused = [LOAD, overwrites(block), Poll(1)]
    return run(STORED, reused, [row(B, 4, 5, blocks=[block, 4]), say(B, 0, 2)])


@clause(
    "kv-integrity",
    "spoiled",
    legal=[
        ([], True, 0),
        ([Synced(0)], False, 0),
        ([Batch([])], False, 0),
        ([Batch([])] * 2, False, 1),
    ],
    illegal=[
        ([], False, 0),
        ([Synced(0, 1)], False, 0),
        ([Synced(1)], False, 0),
        ([Batch([])], False, 1),
    ],
)
def test_a_store_follows_the_batch_that_writes_its_block(case):
    between, after_batches, overlap = case
    stored = [*WRITTEN, *between, evolve(STORE, after_batches=after_batches), Poll(0)]
    return run(stored, [LOAD, Poll(1), goes_on(), TOLD], overlap=overlap)


@clause("kv-integrity", "spoiled", legal=[(1, True), (3, False)], illegal=[(1, False)])
def test_a_load_changes_nothing_under_a_running_row(case):
    block, after_batches = case
    load = evolve(LOAD, after_batches=after_batches)
    return run(STORED, [overwrites(block), load, say(B, 0, 1)])


@clause("kv-integrity", "spoiled", legal=[("s", "s")], illegal=[("s", "t"), (None, None)])
def test_only_a_stream_orders_a_load_after_a_store(streams):
    both = evolve(STORE, stream=streams[0]), evolve(LOAD, stream=streams[1])
    return run([*WRITTEN, *both, Poll(0), Poll(1), goes_on(), TOLD])


@clause(
    "kv-integrity",
    "spoiled",
    legal=[(3, [])],
    illegal=[(0, []), (3, [0])],
)
def test_a_stream_passes_on_what_goes_wrong_after_both_have_started(case):
    block, failures = case
    both = evolve(STORE, stream="s"), evolve(LOAD, stream="s")
    return run([*WRITTEN, *both, overwrites(block), Poll(1), goes_on(), TOLD], failures=failures)


@clause("kv-integrity", "spoiled", legal=[[0]], illegal=[[1]])
def test_of_two_stores_in_a_stream_the_later_one_counts(failures):
    all_three = [evolve(each, stream="s") for each in (STORE, STORE, LOAD)]
    return run([*WRITTEN, *all_three, Poll(2), goes_on(), TOLD], failures=failures)


@clause("kv-integrity", "spoiled", legal=[(3, "s"), (0, None)], illegal=[(3, None)])
def test_two_writers_of_one_block_agree_or_are_in_order(case):
    block, stream = case
    stores = evolve(STORE, blocks=[(block, 7)], stream=stream), evolve(STORE, stream=stream)
    first = [*WRITTEN, overwrites(3), *stores, Poll(0), Poll(1)]
    return run(first, [LOAD, Poll(2), goes_on(), TOLD])


@clause("kv-integrity", "spoiled", legal=[[Poll(1)]], illegal=[[]])
def test_a_block_s_copy_takes_what_is_spoiled_along(polls):
    return run(STORED, [LOAD, *polls, evolve(goes_on(5), copies=[(1, 5)]), TOLD])


@exercises("kv-integrity", no=[0], yes=[1])
def test_integrity_needs_a_row_that_reads_what_a_transfer_brought(block):
    return run(STORED, [LOAD, Poll(1), goes_on(block), TOLD])


@clause("batch-shape", "request", legal=[0], illegal=[None])
def test_a_row_may_run_on_its_prefill_rank(by_way_of):
    return apart(WRITTEN, by_way_of=by_way_of)


@clause("kv-integrity", "spoiled", legal=[[Synced(1)]], illegal=[[]])
def test_a_copy_between_ranks_follows_only_its_source_s_batches(between):
    other = evolve(B, rank=1)
    requests = [evolve(A, rank=1, prefill_rank=0), other]
    pull = Transfer(0, 1, [(0, 1)], after_batches=True)
    first = [*WRITTEN, evolve(overwrites(1), rank=1), *between, pull, Poll(0)]
    second = [evolve(goes_on(), rank=1), TOLD]
    return run(first, second, requests=requests, ranks=2, prefill_ranks=1)


FAILED = Output("a", finish="failed")


@clause("output", "reason", legal=[(0, [0])], illegal=[(0, []), (1, [0])])
def test_a_request_fails_only_if_a_transfer_did_while_it_was_open(case):
    arrives, failures = case
    requests = [evolve(A, arrives=arrives)]
    return run([MESSAGE, Poll(0)], [FAILED], requests=requests, failures=failures)


@clause("output", "reason", legal=[(apart, 1)], illegal=[(apart, 0), (run, 1)])
def test_a_slow_transfer_fails_a_request_only_with_prefill_ranks(case):
    return case[0]([MESSAGE], [FAILED], delays=[case[1]])


@clause("progress", "stall", legal=[9 + PATIENCE - 1], illegal=[9 + PATIENCE + 1])
def test_the_engine_may_stand_still_until_a_transfer_is_due(steps):
    return run([MESSAGE], *idle(steps - 1), delays=[9])


@clause("progress", "stall", legal=[PATIENCE - 1], illegal=[PATIENCE + 1])
def test_a_transfer_is_no_advance(steps):
    return run(*([MESSAGE, Poll(number)] for number in range(steps)))


@clause("reclaim", "blocks", legal=[(PATIENCE, 1)], illegal=[(PATIENCE + 1, 1), (2, 2)])
def test_a_transfer_s_blocks_are_held_until_patience_after_its_end(case):
    steps, used = case
    in_flight = [[STORE, free(31)], *[[free(31)]] * 2 * PATIENCE, [Poll(0), free(31)]]
    return run(
        *in_flight, *[[free(32 - used)]] * (steps - 1), [free(32)], requests=[evolve(A, arrives=99)]
    )


@clause("reclaim", "blocks", legal=[0], illegal=[None])
def test_a_request_holds_blocks_on_both_its_ranks(by_way_of):
    return apart([free(28, 28)], by_way_of=by_way_of)


@clause("dp-lockstep", "sequence", legal=[1], illegal=[0])
def test_instances_owe_each_other_no_lockstep(prefill_ranks):
    alone = [Batch([prefill(A)], rank=1)]
    return run(alone, requests=[evolve(A, rank=1)], ranks=2, prefill_ranks=prefill_ranks)


@clause("fcfs", "order", legal=[8], illegal=[0])
def test_promises_bind_only_while_no_kv_moves(host_blocks):
    return run([prefill(B)], promises=["fcfs"], host_blocks=host_blocks)


@clause("reclaim", "blocks", legal=[32], illegal=[31])
def test_a_prefill_rank_gives_its_blocks_back(left):
    brief = evolve(A, max_tokens=1)
    served = [prefill(brief), say(brief, 0, 1, "length")]
    return apart(served, *[[free(31, 32)]] * PATIENCE, [free(left, 32)], request=brief)
