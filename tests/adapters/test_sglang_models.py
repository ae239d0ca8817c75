"""The SGLang adapter with a window, with Mamba states and with media."""

from importlib.util import find_spec

import pytest
from attrs import evolve

if find_spec("sglang") is None:
    pytest.skip("needs SGLang: see scripts/engine-env", allow_module_level=True)

from stepcheck_adapters.sglang import SGLang  # First, because it keeps SGLang off the network.

# isort: split
from sglang.srt.managers import mm_schedule, req_types, scheduler
from sglang.srt.managers.schedule_batch import ScheduleBatch

from stepcheck import Config, Scenario, check
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.defects import defect
from stepcheck_adapters.sglang import runner
from stepcheck_spec.cache_records import Cache
from stepcheck_spec.media_records import Item
from stepcheck_spec.scenario import ScriptedRequest
from tests.events import Events

ROOMY = Config(8, 2, 2, 40, 40, chunked_prefill=True, prefix_cache=True)
PROMPT = tuple(range(5, 12))
PLACEHOLDER = 4


def two_turns(cache, options=(), **changes):
    """The second prompt extends the first."""
    config = evolve(ROOMY, caches=[Cache(), cache], options=dict(options), **changes)
    second = ScriptedRequest("b", (*PROMPT, 20, 21, 22), 9, arrives=4)
    return Scenario(SGLang.fit(config), [ScriptedRequest("a", PROMPT, 1), second])


def with_a_window(**changes):
    window = Cache(kind="window", span=3, num_blocks=20)
    return two_turns(window, {"swa_eviction_interval": 1}, **changes)


def with_states(options=(), **changes):
    return two_turns(Cache(kind="state", num_blocks=12), options, **changes)


def with_items(first="A", second="A", gaps=(), prefix_cache=False, **options):
    """Two prompts with one item each, which takes two chunks."""
    config = evolve(ROOMY, max_batch_tokens=4, prefix_cache=prefix_cache, options=options)
    prompt = (5, *[PLACEHOLDER] * 6, 6)
    requests = [
        ScriptedRequest(id, prompt, 2, media=[Item(name, 1, 6, gaps)], arrives=arrives)
        for id, name, arrives in (("a", first, 0), ("b", second, 6))
    ]
    return Scenario(config, requests)


def conforming(scenario):
    events = Events()
    assert play(SGLang, scenario, events).violation is None
    return events


def broken(scenario):
    """The rule, which no known defect may excuse."""
    rule = play(SGLang, scenario).violation.rule
    with pytest.raises(AssertionError, match=f"{rule} broken"):
        check(SGLang, scenario)
    return rule


@pytest.mark.parametrize("prefix_cache", [False, True])
def test_a_window_loses_its_addresses_from_behind(prefix_cache):
    first, *_, last = conforming(with_a_window(prefix_cache=prefix_cache)).rows("b")
    assert first.start == 6 * prefix_cache
    full, window = last.caches
    assert None not in full.slots and None in window.slots


def test_a_request_is_served_that_is_longer_than_the_pool_that_sglang_gives_its_window():
    scenario = with_a_window(prefix_cache=False, max_batch_requests=1, max_batch_tokens=2)
    assert scenario.config.caches[1].num_blocks * 2 < 19 <= SGLang.largest_request(scenario.config)
    assert conforming(scenario).outputs("b")[-1].finish == "length"


def test_a_window_that_is_freed_too_soon_is_caught(monkeypatch):
    evict = ScheduleBatch._evict_swa
    monkeypatch.setattr(
        ScheduleBatch, "_evict_swa", lambda self, req, at, **rest: evict(self, req, at + 1, **rest)
    )
    assert broken(with_a_window(prefix_cache=False, block_size=1)) == "cache-capacity"


def test_the_stall_between_chunks_is_the_window_pool_s_known_defect():
    scenario = scenario_file.load(defect("sglang-1.0.1-window-pool-chunk-stall"))
    events = Events()
    assert play(SGLang, scenario, events).violation.rule == "progress" and events.rows("a")
    assert "window's pool" in check(SGLang, scenario).known.reason


@pytest.mark.parametrize(
    ("strategy", "overlap", "block_size", "hit"),
    [
        ("extra_buffer", 0, 2, 6),
        ("extra_buffer", 1, 2, 6),
        ("extra_buffer_lazy", 1, 2, 6),
        ("no_buffer", 0, 1, 7),
    ],
)
def test_a_hit_starts_from_a_copy_of_a_checkpoint(strategy, overlap, block_size, hit):
    options = {"mamba_radix_cache_strategy": strategy}
    scenario = with_states(options, overlap=overlap, block_size=block_size)
    assert scenario.config.options == options
    events = conforming(scenario)
    first = events.rows("b")[0]
    [batch] = [batch for batch in events.batches if first in batch.rows]
    assert first.start == hit
    assert first.caches[1].read in [target for source, target in batch.copies if source >= 0]


def test_a_decode_takes_checkpoints_at_the_interval():
    rows = conforming(with_states({"mamba_track_blocks": 2})).rows("b")[1:]
    assert [row.start + 1 for row in rows if len(row.caches[1].writes) == 2] == [12, 16]


def test_a_checkpoint_that_the_kernel_takes_elsewhere_is_caught(monkeypatch):
    track = ScheduleBatch._mamba_radix_cache_v2_req_prepare_for_extend

    def a_chunk_early(self, req):
        entry = track(self, req)
        return entry._replace(track_seqlen=entry.track_seqlen - 2 * (req.rid == "a"))

    monkeypatch.setattr(ScheduleBatch, track.__name__, a_chunk_early)
    assert broken(with_states()) == "kv-integrity"


def test_a_hit_without_its_copy_is_caught(monkeypatch):
    monkeypatch.setattr(runner.Runner, "_maybe_execute_deferred_mamba_cow_and_clear", lambda *_: 0)
    assert broken(with_states()) == "kv-integrity"


@pytest.mark.parametrize("modality", ["image", "audio"])
@pytest.mark.parametrize("gaps", [(), (2,)])
@pytest.mark.parametrize(("size", "encodes"), [(None, 1), (0, 4)])
def test_an_item_is_encoded_whenever_the_cache_lacks_it(size, encodes, gaps, modality):
    events = conforming(with_items(gaps=gaps, embedding_cache_size=size, modality=modality))
    assert sum(len(batch.encodes) for batch in events.batches) == encodes


def test_an_eviction_is_a_drop():
    batches = conforming(with_items(second="B", embedding_cache_size=6)).batches
    assert [id for batch in batches for id in batch.drops] == ["A"]


def test_each_rank_encodes_for_itself():
    scenario = with_items()
    first, second = scenario.requests
    scenario = Scenario(evolve(scenario.config, ranks=2), [first, evolve(second, rank=1)])
    assert [batch.rank for batch in conforming(scenario).batches if batch.encodes] == [0, 1]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("second", "start"), [("A", 6), ("B", 0)])
def test_only_the_same_item_is_a_hit(second, start, causal):
    scenario = with_items(second=second, prefix_cache=True, causal_media_prefix=causal)
    assert conforming(scenario).rows("b")[0].start == start


def test_a_radix_key_without_the_item_is_caught(monkeypatch):
    same = req_types._compute_pad_values(bytes(32))
    monkeypatch.setattr(req_types, "_compute_pad_values", lambda identity: same)
    assert broken(with_items(second="B", prefix_cache=True)) == "kv-integrity"


def test_an_encoding_that_outlives_a_reset_is_caught(monkeypatch):
    scenario = evolve(with_items(), cache_resets=[5])
    conforming(scenario)
    monkeypatch.setattr(scheduler, "clear_mm_embedding_cache", lambda: None)
    assert broken(scenario) == "kv-integrity"


def test_the_wrong_part_of_an_encoding_is_caught(monkeypatch):
    cut = mm_schedule._slice_item_chunk
    monkeypatch.setattr(mm_schedule, "_slice_item_chunk", lambda *given: cut(*given).flip(0))
    assert "is embedded as" in play(SGLang, with_items()).violation.message
