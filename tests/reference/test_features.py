"""The reference's several caches, its encoder, its host tier and its router, on small cases."""

import pytest

from benchmarks.faults.notation import STEM, ask, case, comes_back, shows
from stepcheck import Cache
from stepcheck.run.runner import play
from stepcheck_adapters.reference import Reference
from stepcheck_spec.features.transfers.notices import TransferStarted
from tests.events import Events

WINDOW, CHUNK = Cache(kind="window", span=3), Cache(kind="chunk", span=4)
STATE = Cache(kind="state")
TEN = tuple(range(20, 30))


def run(scenario):
    events = Events()
    assert play(Reference, scenario, events).violation is None
    return events


def starts(events, number):
    return [row.start for row in events.rows(f"r{number:03}")]


def reasons(events, number):
    whys = (step.excluded.get(f"r{number:03}") for step in events.steps)
    return [why.reason for why in whys if why]


def routes(events):
    transfers = (each.transfer for each in events.of(TransferStarted))
    return [(each.source, each.destination, len(each.blocks)) for each in transfers]


@pytest.mark.parametrize(("cache", "most"), [(Cache(), 10), (WINDOW, 2), (CHUNK, 2), (STATE, 1)])
def test_a_long_decode_holds_only_what_its_kind_reads(cache, most):
    steps = run(case(ask(1, 20), budget=32, caches=[cache])).steps[:20]
    assert 32 - min(step.free_blocks[0] for step in steps) == most


@pytest.mark.parametrize(
    ("caches", "shared", "start"),
    [
        ([WINDOW], 7, 6),
        ([STATE], 7, 6),
        ([Cache(), Cache(block_size=4)], 7, 4),
        ([Cache(lookahead=1)], 7, 6),
        ([Cache(lookahead=1)], 6, 4),
        ([CHUNK], 0, 8),
        ([Cache(), CHUNK], 0, 0),
    ],
)
def test_a_hit_ends_where_every_cache_can_go_on(caches, shared, start):
    second = ask((*TEN[:shared], *[9] * (10 - shared)), at=1)
    scenario = case(ask(TEN), second, blocks=64, prefix_cache=True, draft_tokens=1, caches=caches)
    assert starts(run(scenario), 1) == [start]


def test_a_request_waits_for_the_tightest_pool():
    caches = [Cache(), Cache(num_blocks=4)]
    events = run(case(ask(5), ask(5), caches=caches))
    why = events.steps[0].excluded["r001"]
    assert (why.reason, why.needed, why.available) == ("cache-capacity", 3, 1)
    assert min(events.rows("r000")[0].caches[1].blocks) == 32


def encoder_s_deeds(scenario):
    batches = run(scenario).batches
    return [(b.drops, b.encodes) for b in batches if b.encodes and "last" not in b.encodes]


def test_an_encoding_is_shared_and_the_least_recently_used_goes_first():
    requests = [shows(at, **{id: 2}) for at, id in enumerate("xyxzx")]
    deeds = encoder_s_deeds(case(*requests, encoder_cache=4))
    assert deeds == [((), ("x",)), ((), ("y",)), (("y",), ("z",))]


@pytest.mark.parametrize("limit", ["encoder_budget", "encoder_cache"])
def test_a_chunk_stops_before_the_item_that_has_no_room(limit):
    events = run(case(shows(x=2, y=2), chunked_prefill=True, **{limit: 3}))
    assert starts(events, 0) == [0, 2]


def test_no_small_item_overtakes_a_request_that_waits_for_the_encoder():
    events = run(case(shows(x=2), shows(y=3), shows(z=1), encoder_budget=3))
    assert [batch.encodes for batch in events.batches[:3]] == [("x",), ("y",), ("z",)]
    assert reasons(events, 1) == ["encoder-budget"]


def test_an_evicted_prompt_comes_back_from_the_host():
    events = run(comes_back(delays=(0, 0, 2)))
    assert routes(events)[:3] == [(0, "host 0", 2), (0, "host 0", 2), ("host 0", 0, 2)]
    assert (reasons(events, 2), starts(events, 2)) == (["fetching"] * 3, [4])


def test_a_failed_fetch_is_not_tried_again():
    events = run(comes_back(failures=(2,)))
    assert routes(events).count(("host 0", 0, 2)) == 1
    assert starts(events, 2) == [0]


def test_a_fetch_does_not_evict_the_start_of_its_own_prompt():
    """The start is the least recently used block by then."""
    requests = ask(STEM), ask(3, at=2), ask((7, 8, 9), at=4), ask(STEM, at=8)
    events = run(case(*requests, blocks=4, prefix_cache=True, host_blocks=16))
    assert ("host 0", 0, 1) in routes(events)
    assert starts(events, 3) == [4]


def test_a_full_host_stores_what_it_has_room_for():
    events = run(case(ask(STEM), prefix_cache=True, host_blocks=1))
    assert routes(events)[0] == (0, "host 0", 1)


def routed(delays=(), failures=(), **fields):
    request = ask(STEM, 2, rank=1, prefill_rank=0, **fields)
    config = {"prefix_cache": True, "ranks": 2, "prefill_ranks": 1}
    events = run(case(request, delays=delays, failures=failures, **config))
    rows = [
        (b.rank, row.start) for b in events.batches for row in b.rows if row.request_id == "r000"
    ]
    return rows, [token for output in events.outputs("r000") for token in output.tokens]


def test_the_decoder_goes_on_from_the_blocks_that_it_pulls():
    rows, tokens = routed()
    assert (rows, len(tokens)) == ([(0, 0), (1, 4), (1, 5)], 2)


def test_after_a_failed_pull_the_decoder_computes_the_prompt_itself():
    assert routed(failures=(1,)) == ([(0, 0), (1, 0), (1, 5)], routed()[1])


def test_a_request_that_is_aborted_on_its_way_never_arrives():
    assert routed(delays=(3,), aborts=2) == ([(0, 0)], [])
