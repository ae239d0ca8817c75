"""The rules for several caches: windows, chunks, states and a drafter's KV."""

from attrs import evolve

from stepcheck import Batch, Cache, State, Step, Table
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import PATIENCE, A, B, answer, ask, free, replay, row, say

FULL, STATE, DRAFTER = Cache(), Cache(kind="state"), Cache(lookahead=1)
WINDOW, CHUNK = Cache(kind="window", span=4), Cache(kind="chunk", span=8)
LONG = ask("a", 12)
TWIN = evolve(A, id="b")


def at(request, start, end, *entries, drafts=()):
    """A row with an entry for each cache. A list stands for a table of those blocks."""
    caches = [Table(blocks=each) if isinstance(each, list) else each for each in entries]
    return row(request, start, end, drafts, blocks=None, caches=caches)


def saves(block, length, read=None):
    return State(read=read, writes=[(length, block)])


def run(caches, requests, *steps, **config):
    return replay(requests, *steps, caches=caches, **{"chunked_prefill": True, **config})


@clause(
    "cache-capacity",
    "address",
    legal=[at(A, 0, 3, [0], saves(1, 3)), at(A, 0, 3, Table(slots=[2, 0, 1]), saves(1, 1))],
    illegal=[
        at(A, 0, 3),
        at(A, 0, 3, [0]),
        at(A, 0, 3, saves(1, 3), [0]),
        at(A, 0, 3, [0], saves(1, 3), [2]),
        evolve(at(A, 0, 3, [0], saves(1, 3)), blocks=[0]),
        at(A, 0, 3, Table(), saves(1, 3)),
        at(A, 0, 3, [None], saves(1, 3)),
        at(A, 0, 3, Table(slots=[0, 1]), saves(1, 3)),
        at(A, 0, 3, Table(blocks=[0], slots=[0, 1, 2]), saves(1, 3)),
        at(A, 0, 3, Table(blocks=[0], write_slots=[0, 1]), saves(1, 3)),
        at(A, 0, 3, [0], saves(1, 0)),
        at(A, 0, 3, [0], saves(1, 4)),
    ],
)
def test_a_row_has_a_sound_entry_for_each_cache(first):
    return run([FULL, STATE], [A], [first])


@clause("cache-capacity", "address", legal=[0], illegal=[None])
def test_only_the_first_row_starts_from_no_state(read):
    return run([STATE], [A], [at(A, 0, 3, saves(0, 3))], [at(A, 3, 4, saves(0, 4, read))])


def goes_on(cache, start, first_block):
    """A row from `start` whose table has this in place of the block with positions 0 to 3."""
    steps = [at(LONG, 0, start, [0, 1, 2])], [at(LONG, start, 12, [first_block, 1, 2])]
    return run([cache], [LONG], *steps)


PASSED, STILL_READ = [(WINDOW, 7), (CHUNK, 8)], [(WINDOW, 6), (CHUNK, 7), (FULL, 11)]


@clause("cache-capacity", "address", legal=PASSED, illegal=STILL_READ)
def test_only_what_is_read_needs_an_address(case):
    return goes_on(*case, None)


@clause("kv-integrity", "unwritten", legal=PASSED, illegal=STILL_READ)
def test_an_entry_that_is_not_read_may_be_anything(case):
    return goes_on(*case, 9)


@clause("kv-integrity", "foreign", legal=PASSED, illegal=STILL_READ)
def test_a_block_that_was_passed_may_go_to_another(case):
    cache, start = case
    steps = [at(LONG, 0, start, [0, 1, 2])], [at(ask("b", 4), 0, 4, [0])]
    return run([cache], [LONG, ask("b", 4)], *steps, [at(LONG, start, 12, [0, 1, 2])])


@clause("cache-capacity", "address", legal=[[0, 1, 2]], illegal=[[0, 1], [0, None, 2], []])
def test_a_ring_needs_addresses_for_what_its_last_row_wrote(slots):
    first = Table(slots=slots, write_slots=[0, 1, 2], reads_first=True)
    return run([WINDOW], [A], [at(A, 0, 3, first)], [at(A, 3, 4, evolve(first, write_slots=[3]))])


def ring(reads_first, writes=(0, 1, 2)):
    """Position 3 takes the slot of position 0, which it also reads."""
    first = Table(slots=[], write_slots=writes, reads_first=True)
    second = Table(slots=[0, 1, 2, 0], reads_first=reads_first)
    return run([WINDOW], [A], [at(A, 0, 3, first)], [at(A, 3, 4, second)])


@clause("kv-integrity", "foreign", legal=[True], illegal=[False])
def test_a_ring_must_read_before_it_writes(reads_first):
    return ring(reads_first)


@clause("kv-integrity", "unwritten", legal=[(0, 1, 2)], illegal=[(None, 1, 2)])
def test_a_discarded_token_cannot_be_read(writes):
    return ring(True, writes)


@clause("cache-capacity", "address", legal=[(1, 64), (2, 4)], illegal=[(2, 64)])
def test_scratch_needs_addresses_within_the_model_s_length(case):
    first = at(A, 0, 3, Table(blocks=[0], scratch=case[0]))
    return run([DRAFTER], [evolve(A, max_tokens=1)], [first], draft_tokens=2, max_model_len=case[1])


@clause("kv-integrity", "foreign", legal=[0], illegal=[1])
def test_scratch_spoils_what_is_there(scratch):
    both = [at(A, 0, 3, [0]), at(B, 0, 3, Table(slots=[4, 5, 6, 0], scratch=scratch))]
    return run([DRAFTER], [A, B], both, [at(A, 3, 4, [0])], draft_tokens=2)


@clause(
    "cache-capacity",
    "pool",
    legal=[([0, 1], 40), ([0, -1], 41), ([0, 1, 2], 40)],
    illegal=[([0, 2], 40), ([0, 1], 41)],
)
def test_each_pool_has_its_size_and_only_touched_blocks_count(case):
    blocks, state = case
    first = [at(LONG, 0, 8, [0, 1], saves(40 if blocks[1] >= 0 else -2, 8))]
    again = [at(LONG, 0, 8, blocks, saves(state, 8))]
    return run([FULL, evolve(STATE, num_blocks=1)], [LONG], first, again, num_blocks=2)


@clause("cache-capacity", "free-blocks", legal=[[5], [3]], illegal=[[6], [-1], [5, 5]])
def test_each_pool_s_count_is_within_it(counts):
    return run([FULL, evolve(FULL, num_blocks=5)], [A], [Step(own_free_blocks=[counts])])


@exercises("cache-capacity", no=[8], yes=[7])
def test_the_tightest_pool_is_the_one_on_trial(blocks):
    return run([FULL, evolve(FULL, num_blocks=blocks)], [A, B], [at(A, 0, 3, [0], [40])])


@clause("kv-integrity", "clash", legal=[[1]], illegal=[[0], Table(slots=[3, 4, 5])])
def test_two_caches_use_no_block_in_one_batch(second):
    return run([FULL, WINDOW], [A], [at(A, 0, 3, [0], second)])


@clause("kv-integrity", "clash", legal=[TWIN], illegal=[B])
def test_two_rows_write_one_slot_only_alike(other):
    return run([WINDOW], [A, other], [at(A, 0, 3, [0]), at(other, 0, 3, [0])])


@clause("kv-integrity", "foreign", legal=[([0, 2], [1, 3])], illegal=[([1, 2], [0, 3])])
def test_the_same_tokens_in_another_cache_are_foreign(tables):
    return run([FULL, FULL], [LONG], [at(LONG, 0, 4, [0], [1])], [at(LONG, 4, 5, *tables)])


@clause("kv-integrity", "foreign", legal=[24], illegal=[3])
def test_a_write_by_another_cache_voids_the_whole_block(slot):
    other = [at(B, 0, 1, [5], Table(slots=[slot]))]
    last = [at(A, 2, 3, Table(slots=[0, 1, 8]), [1])]
    return run([FULL, FULL], [A, B], [at(A, 0, 2, [0], [1])], other, last)


@clause("kv-integrity", "unwritten", legal=[8], illegal=[4])
def test_a_cache_has_its_own_block_size(size):
    steps = [at(LONG, 0, 8, [0, 1])], [at(LONG, 8, 9, [0, 2, 3])]
    return run([Cache(block_size=size)], [LONG], *steps)


CHECKPOINTED = [at(A, 0, 3, State(writes=[(2, 0), (3, 1)]))]


@clause("kv-integrity", "foreign", legal=[(2, 0), (3, 1)], illegal=[(3, 0), (2, 1), (0, 0)])
def test_a_row_reads_the_state_at_exactly_its_start(case):
    start, block = case
    return run([STATE], [A], CHECKPOINTED, [at(A, start, 4, saves(2, 4, block))])


@clause("kv-integrity", "unwritten", legal=[[(1, 5)]], illegal=[[], [(1, 5), (9, 5)]])
def test_a_copy_moves_a_state_and_one_from_nowhere_erases(copies):
    return run([STATE], [A], CHECKPOINTED, [Batch([at(A, 3, 4, saves(5, 4, 5))], copies=copies)])


@clause("kv-integrity", "unwritten", legal=[[]], illegal=[[1]])
def test_a_reset_voids_every_cache(resets):
    return run([STATE], [A], CHECKPOINTED, [at(A, 3, 4, saves(1, 4, 1))], resets=resets)


@clause("kv-integrity", "unwritten", legal=[False], illegal=[True])
def test_a_state_cannot_be_read_in_the_batch_that_saves_it(together):
    hit = [at(TWIN, 2, 3, saves(2, 3, 0))]
    steps = [CHECKPOINTED + hit] if together else [CHECKPOINTED, hit]
    return run([STATE], [A, TWIN], *steps, prefix_cache=True)


@clause("kv-integrity", "clash", legal=[2], illegal=[0])
def test_no_row_changes_a_state_that_another_starts_from(block):
    rows = [at(A, 3, 4, saves(block, 4, 1)), at(TWIN, 2, 3, saves(3, 3, 0))]
    return run([STATE], [A, TWIN], CHECKPOINTED, rows, prefix_cache=True)


@clause("kv-integrity", "foreign", legal=[2], illegal=[1, 3])
def test_the_next_row_starts_from_the_last_accepted_draft(block):
    drafts = answer(A)[1], answer(A)[2] ^ 1
    verify = at(A, 3, 4, State(read=1, writes=[(4, 1), (5, 2), (6, 3)]), drafts=drafts)
    after = at(A, 5, 6, saves(1, 6, block))
    return run([STATE], [A], CHECKPOINTED, [verify], [after], draft_tokens=2)


@clause(
    "batch-shape", "whole-prompt", legal=[(STATE, True)], illegal=[(STATE, False), (FULL, True)]
)
def test_a_checkpoint_may_split_a_prompt(case):
    cache, prefix_cache = case
    first = at(A, 0, 2, saves(0, 2) if cache is STATE else [0])
    return run([cache], [A], [first], chunked_prefill=False, prefix_cache=prefix_cache)


@exercises("kv-integrity", no=[0], yes=[2])
def test_integrity_needs_a_row_that_goes_on(start):
    return run([WINDOW], [A], [at(A, 0, 2, [0])], [at(A, start, 3, [0])])


def hits_a_drafter_s_block(following, start=4, told=None):
    """The two prompts share a block, and the second has `following` after it."""
    first = ask("a", 5)
    second = evolve(first, id="b", prompt=(*first.prompt[:4], following or first.prompt[4]))
    chunk = Table(blocks=[0], next_token=told or first.prompt[4])
    steps = [at(first, 0, 4, chunk)], [at(second, start, 5, [0 if start else 2, 1])]
    config = {"promises": ["draft-kv"], "draft_tokens": 1, "prefix_cache": True}
    return run([DRAFTER], [first, second], *steps, **config)


@clause("draft-kv", "next-token", legal=[(None, 4), (7, 3)], illegal=[(7, 4), (None, 4, 7)])
def test_a_drafter_s_hit_covers_the_next_token(case):
    return hits_a_drafter_s_block(*case)


@clause("draft-kv", "next-token", legal=[A.prompt[2]], illegal=[None])
def test_within_a_prompt_the_next_token_is_not_the_sampled_one(told):
    steps = [at(A, 0, 2, Table(blocks=[0], next_token=told))], [at(A, 2, 3, [0])]
    return run([DRAFTER], [A], *steps, [at(A, 3, 4, [0])], promises=["draft-kv"], draft_tokens=1)


@exercises("draft-kv", no=[0], yes=[4])
def test_draft_kv_needs_a_hit(start):
    return hits_a_drafter_s_block(None, start)


@clause(
    "reclaim",
    "blocks",
    legal=[(WINDOW, 4, {}), (STATE, 3, {}), (STATE, 7, {"prefix_cache": True})],
    illegal=[(WINDOW, 5, {}), (STATE, 4, {}), (STATE, 8, {"prefix_cache": True})],
)
def test_each_pool_holds_at_most_the_full_lengths(case):
    cache, used, config = case
    step = Step(free_blocks=[32], own_free_blocks=[[9 - used]])
    return run([FULL, evolve(cache, num_blocks=9)], [A], [step], **config)


@clause("reclaim", "blocks", legal=[PATIENCE], illegal=[PATIENCE + 1])
def test_a_pool_of_its_own_comes_back_within_patience(steps):
    brief, held = evolve(A, max_tokens=1), [Step(own_free_blocks=[[8]])]
    served = [at(brief, 0, 3, [0], [40]), say(brief, 0, 1, "length")]
    caches = [FULL, evolve(WINDOW, num_blocks=9)]
    return run(caches, [brief], served, *[held] * steps, [Step(own_free_blocks=[[9]])])


def keeps_its_blocks(cache, rows, used):
    """A request of 6 blocks at full length, whose decodes all start past its first two."""
    blocks = list(range(6))
    decodes = [[at(LONG, 12 + n, 13 + n, blocks), free(32 - used)] for n in range(rows)]
    return run([cache], [LONG], [at(LONG, 0, 12, blocks)], *decodes, promises=["window-release"])


@clause(
    "window-release",
    "blocks",
    legal=[(WINDOW, PATIENCE - 1, 6), (WINDOW, PATIENCE, 4), (CHUNK, PATIENCE, 4), (FULL, 5, 6)],
    illegal=[(WINDOW, PATIENCE, 5), (CHUNK, PATIENCE, 5)],
)
def test_a_window_gives_back_what_it_has_long_passed(case):
    return keeps_its_blocks(*case)


@exercises("window-release", no=[10], yes=[9])
def test_window_release_needs_a_whole_block_behind_the_window(span):
    return keeps_its_blocks(evolve(WINDOW, span=span), PATIENCE, 4)


def repeat(caches, start, shared=13, **config):
    """Serve a prompt of 13, and then start one that has so many of its tokens from `start`."""
    first = ask("a", 13, max_tokens=1)
    again = evolve(first, id="b", prompt=(*first.prompt[:shared], 7, 7), arrives=1)
    tables = [list(range(10 * index, 10 * index + 4)) for index in range(len(caches))]
    served = [at(first, 0, 13, *tables), say(first, 0, 1, "length")]
    second = [at(again, start, shared + 2, *tables)]
    config |= {"prefix_cache": True, "promises": ["prefix-reuse"]}
    return run(caches, [first, again], served, second, **config)


@clause("prefix-reuse", "hit", legal=[(4, 12), (8, 8), (6, 12)], illegal=[(4, 8), (8, 4), (6, 6)])
def test_a_hit_is_due_in_units_of_all_block_sizes(case):
    return repeat([FULL, Cache(block_size=case[0])], case[1])


@clause(
    "prefix-reuse",
    "hit",
    legal=[(WINDOW, 12, 13), (WINDOW, 0, 12)],
    illegal=[(WINDOW, 8, 13), (FULL, 0, 12)],
)
def test_a_window_owes_a_hit_only_where_a_prompt_ended(case):
    return repeat([FULL, case[0]], *case[1:])


@clause("prefix-reuse", "hit", legal=[8], illegal=[4])
def test_with_drafts_a_window_owes_one_unit_less(start):
    return repeat([FULL, WINDOW], start, draft_tokens=1)
