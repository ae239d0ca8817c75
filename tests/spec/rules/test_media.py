"""What `media` adds to the rules."""

from attrs import evolve

from stepcheck import Batch, Cache, Item, Output, Table
from stepcheck.scenarios.prompts import PLACEHOLDER, with_placeholders
from tests.spec.rules.cases import clause, exercises
from tests.spec.rules.script import PATIENCE, B, ask, decode, prefill, replay, row, say


def showing(name, length, *items, **fields):
    request = ask(name, length, **fields)
    return evolve(request, prompt=with_placeholders(request.prompt, items), media=items)


X, Y = Item("x", 2, 3), Item("y", 5, 2)
ONE, TWO = showing("a", 8, X), showing("a", 8, X, Y)


def batch(*rows, encodes="", drops="", rank=0):
    """A step. Each letter is an item's id."""
    return [Batch(rows, rank, encodes=tuple(encodes), drops=tuple(drops))]


def run(requests, *steps, **config):
    return replay(requests, *steps, **{"chunked_prefill": True, **config})


@clause("batch-shape", "item", legal=[0], illegal=[1])
def test_only_a_submitted_item_is_encoded(arrives):
    return run([evolve(ONE, arrives=arrives)], batch(encodes="x", drops="z"))


@clause(
    "batch-shape",
    "whole-item",
    legal=[(X, 2), (X, 5), (Item("x", 2, 4, [3]), 5), (Item("x", 2, 4, [0]), 3)],
    illegal=[(X, 3), (X, 4), (Item("x", 2, 4, [2]), 5)],
)
def test_a_row_stops_within_no_whole_item(case):
    request = showing("a", 8, case[0])
    return run([request], batch(row(request, 0, case[1]), encodes="x"), whole_items=True)


@clause("batch-shape", "whole-item", legal=[False], illegal=[True])
def test_other_items_may_be_cut(whole):
    return run([ONE], batch(row(ONE, 0, 3), encodes="x"), whole_items=whole)


@clause("token-budget", "encoder", legal=[("xy", 5), ("xy", 0)], illegal=[("xy", 4), ("xyy", 5)])
def test_a_batch_encodes_within_the_budget(case):
    return run([TWO], batch(prefill(TWO), encodes=case[0]), encoder_budget=case[1])


@clause("token-budget", "encoder", legal=[[1]], illegal=[[]])
def test_a_gap_costs_the_encoder_nothing(gaps):
    requests = [showing("a", 8, evolve(X, gaps=gaps)), showing("b", 8, Y)]
    return run(requests, batch(encodes="xy"), encoder_budget=4)


@clause(
    "cache-capacity",
    "encoder",
    legal=[("y", "", 5), ("y", "x", 3), ("x", "", 3), ("y", "", 0)],
    illegal=[("y", "", 4), ("y", "y", 4), ("xy", "x", 4)],
)
def test_a_rank_holds_encodings_within_its_cache(case):
    encodes, drops, room = case
    return run([TWO], batch(encodes="x"), batch(encodes=encodes, drops=drops), encoder_cache=room)


@clause("cache-capacity", "encoder", legal=["x"], illegal=[""])
def test_a_stale_encoding_takes_room_until_it_is_dropped(drops):
    steps = batch(encodes="x"), batch(encodes="y", drops=drops)
    return run([TWO], *steps, encoder_cache=3, resets=[1])


@clause("cache-capacity", "encoder", legal=[("x", "y")], illegal=[("xy", "")])
def test_each_rank_has_its_own_encoder_cache(encodes):
    step = batch(encodes=encodes[0]) + batch(encodes=encodes[1], rank=1)
    return run([TWO], step, encoder_cache=3, ranks=2)


@clause(
    "kv-integrity",
    "encoding",
    legal=[(X, 2, 0), (X, 1, 1), (evolve(X, gaps=[0]), 3, 0)],
    illegal=[(X, 3, 0), (X, 2, 1), (evolve(X, gaps=[0]), 3, 1)],
)
def test_a_row_needs_the_items_that_it_reaches(case):
    item, end, lookahead = case
    request = showing("a", 8, item)
    return run([request], [row(request, 0, end, lookahead=lookahead)])


@clause(
    "kv-integrity",
    "encoding",
    legal=[(5, "", "x"), (4, "", ""), (4, "x", "x")],
    illegal=[(4, "", "x")],
)
def test_an_encoding_is_dropped_only_after_its_last_position(case):
    cut, encodes, drops = case
    rest = batch(row(ONE, cut, 8), encodes=encodes, drops=drops)
    return run([ONE], batch(row(ONE, 0, cut), encodes="x"), rest)


@clause("kv-integrity", "encoding", legal=[(True, "x"), (False, "")], illegal=[(True, "")])
def test_a_reset_makes_encodings_stale(case):
    steps = batch(encodes="x"), batch(prefill(ONE), encodes=case[1])
    return run([ONE], *steps, resets=[1], voids=case[0])


@clause("kv-integrity", "encoding", legal=[0], illegal=[1])
def test_an_encoding_serves_only_its_rank(rank):
    first = batch(encodes="x", rank=rank) + batch(rank=1 - rank)
    return run([ONE], first, batch(prefill(ONE)) + batch(rank=1), ranks=2)


@clause(
    "kv-integrity",
    "foreign",
    legal=[[X], [X, Y]],
    illegal=[[evolve(X, id="z")], [], [Item("z", 2, 1), evolve(X, offset=3)]],
)
def test_equal_tokens_share_kv_only_under_equal_items(items):
    first = evolve(ONE, prompt=(PLACEHOLDER,) * 8)
    second = evolve(first, id="b", media=items)
    hit = batch(row(second, 4, 8, blocks=[0, 2]), encodes=[item.id for item in items])
    return run(
        [first, second], batch(prefill(first, blocks=[0, 1]), encodes="x"), hit, prefix_cache=True
    )


@clause(
    "refusal",
    "rejected",
    legal=[
        {"encoder_budget": 2},
        {"encoder_cache": 2},
        {"encoder_cache": 4, "chunked_prefill": False},
        {"max_batch_tokens": 2, "whole_items": True},
    ],
    illegal=[
        {"encoder_budget": 3, "encoder_cache": 3},
        {"encoder_cache": 5, "chunked_prefill": False},
        {"max_batch_tokens": 3, "whole_items": True},
    ],
)
def test_only_a_request_whose_items_do_not_fit_is_refused(config):
    return run([TWO], [Output("a", finish="rejected")], **config)


@clause("progress", "stall", legal=[PATIENCE - 1], illegal=[PATIENCE + 1])
def test_encoding_is_no_advance(steps):
    return run([ONE], *[batch(encodes="x")] * steps)


@clause("work-conserving", "idle", legal=[4], illegal=[5, 0])
def test_a_request_may_wait_for_a_tight_encoder(room):
    requests, first = [ONE, showing("b", 8, Y)], batch(prefill(ONE), encodes="x")
    return run(requests, first, promises=["work-conserving"], encoder_cache=room)


@clause("decode-first", "displaced", legal=[4], illegal=[5])
def test_decode_first_needs_an_ample_encoder(room):
    steps = [prefill(B)], [row(TWO, 0, 2)], [decode(B)]
    return run([TWO, B], *steps, promises=["decode-first"], encoder_budget=room)


@clause("prefix-reuse", "hit", legal=[X], illegal=[Item("x", 1, 3), Item("x", 4, 2)])
def test_no_hit_is_due_that_ends_in_an_item(item):
    first = showing("a", 6, item, max_tokens=1)
    again = evolve(first, id="b", arrives=1)
    served = [*batch(prefill(first), encodes="x"), say(first, 0, 1, "length")]
    return run(
        [first, again], served, [prefill(again)], promises=["prefix-reuse"], prefix_cache=True
    )


@clause("draft-kv", "next-token", legal=["x"], illegal=["z"])
def test_a_next_token_stands_for_its_item(id):
    first = showing("a", 6, Item("x", 4, 2))
    second = evolve(first, id="b", media=[Item(id, 4, 2)])
    chunk = row(first, 0, 4, blocks=None, caches=[Table(blocks=[0], next_token=PLACEHOLDER)])
    hit = row(second, 4, 6, blocks=None, caches=[Table(blocks=[0, 1])])
    config = {"caches": [Cache(lookahead=1)], "draft_tokens": 1, "prefix_cache": True}
    return run([first, second], [chunk], batch(hit, encodes=id), promises=["draft-kv"], **config)


def encoded_again(cut=3, start=3, drops="x", **config):
    steps = batch(row(ONE, 0, cut), encodes="x"), batch(drops=drops)
    rest = batch(row(ONE, start, 8), encodes="x")
    return run([ONE], *steps, rest, promises=["encode-once"], **config)


@clause(
    "encode-once",
    "dropped",
    legal=[
        {"drops": ""},
        {"cut": 5, "start": 5},
        {"cut": 2, "start": 2},
        {"start": 0},
        {"num_blocks": 4},
        {"resets": [1], "voids": False},
    ],
    illegal=[{}, {"cut": 4, "start": 4}, {"num_blocks": 5}],
)
def test_an_encoding_outlasts_the_chunks_of_its_item(circumstances):
    return encoded_again(**circumstances)


@exercises("encode-once", no=[2, 5], yes=[3])
def test_encode_once_needs_two_rows_that_meet_in_an_item(cut):
    return encoded_again(cut, cut, drops="")


@clause("bounded-wait", "overtaken", legal=["started"], illegal=["waits too", "never came"])
def test_plain_requests_may_pass_an_item_only_while_the_encoder_is_in_use(other):
    rival = showing("z", 8, Y)
    plain = [ask(name, max_tokens=1) for name in "bcdefgh"[: PATIENCE + 1]]
    steps = [[prefill(each), say(each, 0, 1, "length")] for each in plain]
    if other == "started":
        steps.insert(0, batch(row(rival, 0, 6), encodes="y"))
    requests = [ONE, *plain] if other == "never came" else [ONE, rival, *plain]
    return run(requests, *steps, promises=["bounded-wait"])
