"""cache-capacity and kv-integrity."""

from attrs import evolve

from stepcheck import Batch
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import A, B, answer, ask, decode, free, prefill, replay, row

LONG = ask("a", 6, max_tokens=2)
TWIN = evolve(LONG, id="b")
SHORT_A, SHORT_B = ask("a", 3, max_tokens=1), ask("b", 3, max_tokens=1)


@clause(
    "cache-capacity",
    "address",
    legal=[
        {"blocks": [0, 1]},
        {"blocks": [0, 1, 2]},
        {"blocks": None, "slots": range(6)},
        {"blocks": [0, 1], "write_slots": range(6)},
    ],
    illegal=[
        {"blocks": [0]},
        {"blocks": []},
        {"blocks": [0, None]},
        {"blocks": None, "slots": range(5)},
        {"blocks": [0, 1], "slots": range(6)},
        {"blocks": [0, 1], "write_slots": range(5)},
    ],
)
def test_every_position_has_an_address(addresses):
    return replay([LONG], [prefill(LONG, **addresses)])


@clause("cache-capacity", "address", legal=[[7]], illegal=[[7, 7]])
def test_a_draft_needs_an_address(drafts):
    return replay([A], [prefill(A, drafts=drafts, blocks=[0])], draft_tokens=2)


@clause("cache-capacity", "address", legal=[(None, None)], illegal=[(None, [0]), ([0], None)])
def test_addresses_are_hidden_in_every_row_or_none(tables):
    return replay([A], [prefill(A, blocks=tables[0])], [decode(A, blocks=tables[1])])


@clause("cache-capacity", "pool", legal=[70], illegal=[71])
def test_blocks_are_counted_over_the_run(block):
    steps = [prefill(A, blocks=[70])], [prefill(B, blocks=[block])]
    return replay([SHORT_A, SHORT_B], *steps, num_blocks=1)


@clause("cache-capacity", "pool", legal=[[10, 20, 99]], illegal=[[10, 98, 99]])
def test_sparse_slots_are_counted_one_by_one(slots):
    steps = [prefill(A, blocks=None, slots=[10, 20, 30])], [prefill(B, blocks=None, slots=slots)]
    return replay([SHORT_A, SHORT_B], *steps, num_blocks=1)


@clause("cache-capacity", "hidden", legal=[(3, False), (4, True)], illegal=[(4, False)])
def test_hidden_rows_fit_the_pool_by_slots(case):
    length, prefix_cache = case
    requests = [ask("a", 5, 1), ask("b", length, 1)]
    rows = [prefill(request, blocks=None) for request in requests]
    return replay(requests, rows, num_blocks=2, prefix_cache=prefix_cache)


@clause("cache-capacity", "free-blocks", legal=[[0], [2]], illegal=[[-1], [3], [], [2, 2]])
def test_free_blocks_lie_within_the_pool(counts):
    return replay([LONG], [free(*counts)], num_blocks=2)


@exercises("cache-capacity", no=[2], yes=[1])
def test_capacity_needs_more_demand_than_blocks(blocks):
    return replay([SHORT_A, SHORT_B], [prefill(A)], num_blocks=blocks)


@clause("kv-integrity", "unwritten", legal=[2], illegal=[3])
def test_a_chunk_skips_no_position(start):
    return replay([LONG], [row(LONG, 0, 2)], [row(LONG, start, 6)], chunked_prefill=True)


@clause("kv-integrity", "unwritten", legal=[2], illegal=[3])
def test_a_hidden_chunk_skips_no_position(start):
    steps = [row(LONG, 0, 2, blocks=None)], [row(LONG, start, 6, blocks=None)]
    return replay([LONG], *steps, chunked_prefill=True)


@clause("kv-integrity", "unwritten", legal=[None], illegal=["other"])
def test_a_hidden_hit_stays_in_its_namespace(namespace):
    twin = evolve(TWIN, namespace=namespace)
    steps = [prefill(LONG, blocks=None)], [row(twin, 4, 6, blocks=None)]
    return replay([LONG, twin], *steps, prefix_cache=True)


@clause(
    "kv-integrity",
    "unwritten",
    legal=[(False, [0]), (False, None)],
    illegal=[(True, [0]), (True, None)],
)
def test_a_reset_voids_all_kv_unless_refused(case):
    voids, blocks = case
    steps = [prefill(A, blocks=blocks)], [decode(A, blocks=blocks)]
    return replay([A], *steps, resets=[1], voids=voids)


@clause("kv-integrity", "unwritten", legal=[[0, 1, 2]], illegal=[[0, 1, 3]])
def test_writes_go_where_the_write_slots_say(slots):
    return replay([A], [prefill(A, blocks=[0], write_slots=slots)])


@clause(
    "kv-integrity",
    "unwritten",
    legal=[[(0, 1)], [(0, 900), (900, 1)]],
    illegal=[[], [(1, 0)], [(900, 1), (0, 900)]],
)
def test_copies_are_done_first_and_in_order(copies):
    return replay([A], [prefill(A, blocks=[0])], [Batch([decode(A, blocks=[1])], copies=copies)])


@clause("kv-integrity", "unwritten", legal=[0], illegal=[1])
def test_ranks_share_no_kv(rank):
    twin = evolve(TWIN, rank=rank)
    first = [Batch([prefill(LONG, blocks=[0, 1])]), Batch([], 1)]
    second = [Batch([row(twin, 4, 6, blocks=[0, 2])], rank), Batch([], 1 - rank)]
    return replay([LONG, twin], first, second, ranks=2, prefix_cache=True)


@clause("kv-integrity", "unwritten", legal=[True], illegal=[False])
def test_a_block_may_be_shared_in_the_batch_that_fills_it(together):
    reader, writer = row(TWIN, 4, 6, blocks=[0, 2]), prefill(LONG, blocks=[0, 1])
    step = [reader, writer] if together else [Batch([reader]), Batch([writer])]
    return replay([LONG, TWIN], step, prefix_cache=True)


@clause("kv-integrity", "foreign", legal=[2], illegal=[0])
def test_a_block_is_not_given_away_while_in_use(block):
    own = {"blocks": [0, 1]}
    steps = [prefill(LONG, **own)], [decode(LONG, **own)], [prefill(B, blocks=[block])]
    return replay([evolve(LONG, max_tokens=9), B], *steps, [decode(LONG, 1, **own)])


@clause("kv-integrity", "foreign", legal=[[(2, 3)]], illegal=[[(2, 0)]])
def test_a_copy_does_not_land_on_a_block_in_use(copies):
    first = [prefill(LONG, blocks=[0, 1]), prefill(B, blocks=[2])]
    return replay([LONG, B], first, [Batch([decode(LONG, blocks=[0, 1])], copies=copies)])


@clause("kv-integrity", "foreign", legal=[[0, 1]], illegal=[[2, 1], [1, 0]])
def test_a_table_keeps_its_entries(blocks):
    first = [prefill(LONG, blocks=[0, 1]), prefill(B, blocks=[2])]
    return replay([LONG, B], first, [decode(LONG, blocks=blocks)])


@clause(
    "kv-integrity",
    "foreign",
    legal=[TWIN, evolve(TWIN, prompt=(*LONG.prompt[:4], 9, 9))],
    illegal=[evolve(TWIN, namespace="other"), evolve(TWIN, prompt=(9, *LONG.prompt[1:]))],
)
def test_a_hit_has_the_same_namespace_and_prefix(other):
    steps = [prefill(LONG, blocks=[0, 1])], [row(other, 4, 6, blocks=[0, 2])]
    return replay([LONG, other], *steps, prefix_cache=True)


@clause("kv-integrity", "foreign", legal=[answer(A)[0]], illegal=[-1])
def test_a_rejected_draft_is_not_cached(draft):
    follower = evolve(B, prompt=(*A.prompt, answer(A)[0], 9))
    steps = [prefill(A, drafts=[draft], blocks=[0])], [row(follower, 4, 5, blocks=[0, 1])]
    return replay([A, follower], *steps, prefix_cache=True, draft_tokens=1)


@clause("kv-integrity", "clash", legal=[evolve(A, id="b")], illegal=[B])
def test_two_rows_write_one_slot_only_with_one_value(other):
    return replay([A, other], [prefill(A, blocks=[0]), prefill(other, blocks=[0])])


@clause("kv-integrity", "clash", legal=[[0, 1]], illegal=[[0, 0]])
def test_a_row_does_not_overwrite_itself(blocks):
    return replay([LONG], [prefill(LONG, blocks=blocks)])


@exercises(
    "kv-integrity",
    no=[[[prefill(A)]], [[prefill(A, blocks=None)], [decode(A, blocks=None)]]],
    yes=[[[prefill(A)], [decode(A)]]],
)
def test_integrity_needs_a_read_through_an_address(steps):
    return replay([A], *steps)
