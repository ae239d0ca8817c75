"""The transformers adapter, against whichever transformers is installed."""

from importlib.metadata import version
from importlib.util import find_spec
from itertools import product

import pytest
from attrs import evolve

if find_spec("transformers") is None or version("transformers") != "5.27.1":
    pytest.skip("needs transformers 5.27.1: see scripts/engine-env", allow_module_level=True)

from transformers.generation.continuous_batching import continuous_api, input_outputs, scheduler
from transformers.generation.continuous_batching.cache_allocators import (
    FullAttentionCacheAllocator,
    SlidingAttentionCacheAllocator,
    cache_allocator,
)
from transformers.generation.continuous_batching.offloading_manager import OffloadingManager

from stepcheck import AdapterError, Config, Scenario, check
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.transformers import Transformers
from stepcheck_spec.cache_records import Cache
from stepcheck_spec.scenario import ScriptedRequest
from tests.events import Events
from tests.project import Project

TIGHT = Config(8, 3, block_size=4, num_blocks=6, max_model_len=24, chunked_prefill=True)
PROMPT = range(5, 14)


def crowd(overlap=0, prefix_cache=False, **options):
    """Three requests with one prompt, which together outgrow the pool."""
    config = evolve(TIGHT, overlap=overlap, prefix_cache=prefix_cache, options=options)
    requests = [ScriptedRequest(id, PROMPT, 12, arrives=2 * at) for at, id in enumerate("abc")]
    return Scenario(config, requests)


def conforming(scenario, engine=Transformers):
    events = Events()
    assert play(engine, scenario, events).violation is None
    return events


def new_failure(scenario, engine=Transformers):
    """The rule that is broken, which no known defect may excuse."""
    violation = play(engine, scenario).violation
    with pytest.raises(AssertionError, match=f"{violation.rule} broken"):
        check(engine, scenario)
    return violation.rule


class NewestFirst(scheduler.FIFOScheduler):
    def _get_waiting_candidates(self):
        return super()._get_waiting_candidates()[::-1]


def with_scheduler(scheduler_cls):
    return type("Custom", (Transformers,), {"scheduler_cls": scheduler_cls})


@pytest.mark.parametrize("known", Transformers.profile.known, ids=lambda known: known.scenario.stem)
@pytest.mark.parametrize("scheduler_cls", [None, NewestFirst])
def test_each_defect_s_scenario_shows_it_in_any_order_of_admission(known, scheduler_cls):
    scenario = scenario_file.load(known.scenario)
    assert Transformers.fit(scenario.config) == scenario.config
    assert check(with_scheduler(scheduler_cls), scenario).known == known


@pytest.mark.parametrize(("overlap", "name"), list(product([0, 1], ["fifo", "prefill_first"])))
def test_preempted_requests_are_recomputed(overlap, name):
    events = conforming(crowd(overlap, scheduler_type=name))
    assert any(row.start == 0 for id in "abc" for row in events.rows(id)[1:])


@pytest.mark.parametrize("overlap", [0, 1])
def test_offloaded_requests_are_copied_back(overlap):
    events = conforming(crowd(overlap, offload_blocks=16))
    assert any(batch.copies for batch in events.batches)
    assert not any(row.start == 0 for id in "abc" for row in events.rows(id)[1:])


@pytest.mark.parametrize(("name", "first"), [("fifo", "a"), ("prefill_first", "b")])
def test_the_schedulers_differ_in_who_goes_first(name, first):
    config = evolve(TIGHT, options={"scheduler_type": name})
    requests = [ScriptedRequest("a", [5], 4), ScriptedRequest("b", PROMPT, 1)]
    assert conforming(Scenario(config, requests)).batches[1].rows[0].request_id == first


@pytest.mark.parametrize(("prefix_cache", "start"), [(False, 0), (True, 8)])
def test_a_prefix_is_shared(prefix_cache, start):
    assert conforming(crowd(prefix_cache=prefix_cache)).rows("b")[0].start == start


def test_a_block_table_serves_decodes_as_far_as_it_is_wide():
    config = evolve(TIGHT, options={"max_blocks_per_request": 2, "pad_inputs": True})
    rows = conforming(Scenario(config, [ScriptedRequest("a", [5, 6, 7], 9)])).rows("a")
    assert [row.start for row in rows if row.blocks] == [3, 4, 5, 6, 7]


@pytest.mark.parametrize("overlap", [0, 1])
def test_an_overlapping_engine_runs_ahead_of_a_stop_token(overlap):
    config = evolve(TIGHT, overlap=overlap)
    [first, *_] = conforming(Scenario(config, [ScriptedRequest("a", [5], 9)])).outputs("a")
    events = conforming(Scenario(config, [ScriptedRequest("a", [5], 9, first.tokens[0])]))
    assert [output.finish for output in events.outputs("a")] == ["stop"]
    assert len(events.rows("a")) == 1 + overlap


def test_without_streaming_all_tokens_come_at_the_end():
    events = conforming(crowd(streaming=False))
    assert [len(output.tokens) for id in "abc" for output in events.outputs(id)] == [12] * 3


def test_a_cancel_frees_the_blocks():
    events = conforming(Scenario(TIGHT, [ScriptedRequest("a", PROMPT, 9, aborts=2)]))
    assert [step.free_blocks for step in events.steps[:3]] == [(4,), (3,), (6,)]


@pytest.mark.parametrize(
    ("limit", "prompt", "served"), [(24, 24, False), (24, 22, True), (23, 22, False)]
)
def test_an_oversize_request_is_rejected(limit, prompt, served):
    config = evolve(TIGHT, max_model_len=limit)
    events = conforming(Scenario(config, [ScriptedRequest("a", [5] * prompt, 9)]))
    assert events.outputs("a")[-1].finish == "rejected"
    assert bool(events.rows("a")) == served


def test_a_custom_scheduler_is_the_one_that_is_judged():
    class Hoarder(scheduler.FIFOScheduler):
        def finish_request(self, request_id):
            self.active_requests.pop(request_id, None)

    alone = Scenario(TIGHT, [ScriptedRequest("a", PROMPT, 2)])
    assert new_failure(alone, with_scheduler(Hoarder)) == "reclaim"


def test_another_stall_after_a_cancel_is_not_excused():
    class Sulky(scheduler.FIFOScheduler):
        def set_request_cancellation(self, request_id):
            super().set_request_cancellation(request_id)
            self._get_waiting_candidates = list

    requests = [ScriptedRequest("a", [5], 20, aborts=1), ScriptedRequest("b", [6], 20, arrives=2)]
    assert new_failure(Scenario(TIGHT, requests), with_scheduler(Sulky)) == "progress"


def test_another_crash_after_a_cancel_in_flight_is_not_excused():
    class Brittle(scheduler.FIFOScheduler):
        def set_request_cancellation(self, request_id):
            self.waiting_requests[request_id]

    config = evolve(TIGHT, overlap=1, prefix_cache=True)
    scenario = Scenario(config, [ScriptedRequest("a", PROMPT, 9, aborts=1)])
    assert new_failure(scenario, with_scheduler(Brittle)) == "no-crash"


def test_a_hash_without_its_parent_is_caught(monkeypatch):
    real = cache_allocator.compute_block_hash
    monkeypatch.setattr(cache_allocator, "compute_block_hash", lambda _, tokens: real(None, tokens))
    scenario = Scenario(evolve(TIGHT, prefix_cache=True), [ScriptedRequest("a", [5] * 9, 2)])
    assert new_failure(scenario) == "kv-integrity"


def test_a_wrong_write_index_is_caught(monkeypatch):
    real = FullAttentionCacheAllocator.get_write_indices
    monkeypatch.setattr(
        FullAttentionCacheAllocator, "get_write_indices", lambda *given: real(*given)[::-1]
    )
    assert new_failure(crowd()) == "kv-integrity"


def test_a_restore_that_copies_nothing_is_caught(monkeypatch):
    real = OffloadingManager.restore_scheduled_requests

    def restore(self, scheduled):
        before = self.cache.cache_tensor.clone()
        real(self, scheduled)
        self.cache.cache_tensor.copy_(before)

    monkeypatch.setattr(OffloadingManager, "restore_scheduled_requests", restore)
    assert new_failure(crowd(offload_blocks=16)) == "kv-integrity"


def test_a_token_that_is_not_carried_over_is_caught(monkeypatch):
    buffers = input_outputs.ContinuousBatchingAsyncIOs
    monkeypatch.setattr(buffers, "carry_over_tokens", lambda *given: None)
    assert new_failure(crowd(overlap=1)) == "batch-shape"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inputs: inputs.update(max_length_q=1), "max_length_q is 1"),
        (lambda inputs: inputs["max_length_k"].update(full_attention=8), "max_length_k is 8"),
        (lambda inputs: inputs["write_index"][0][1:].clamp_(min=16), "padding writes"),
    ],
)
def test_inputs_that_no_row_shows_are_checked(monkeypatch, change, message):
    real = input_outputs.ContinuousBatchingIOs.get_model_kwargs

    def changed(self, **keywords):
        change(inputs := real(self, **keywords))
        return inputs

    monkeypatch.setattr(input_outputs.ContinuousBatchingIOs, "get_model_kwargs", changed)
    scenario = crowd(pad_inputs=True)
    assert message in play(Transformers, scenario).violation.message


def windowed(*caches, **options):
    scenario = crowd(**options)
    return evolve(scenario, config=Transformers.fit(evolve(scenario.config, caches=caches)))


WINDOW = Cache(kind="window", span=3)


def test_a_ring_keeps_only_the_end_of_a_chunk_and_outlasts_its_pool():
    scenario = windowed(WINDOW)
    first, *_, last = conforming(
        evolve(scenario, config=evolve(scenario.config, num_blocks=1))
    ).rows("a")
    assert [slot is None for slot in first.caches[0].write_slots] == [True] * 5 + [False] * 3
    assert last.start == 19 and last.caches[0].reads_first


@pytest.mark.parametrize(("full", "window"), [(None, None), (8, None), (None, 8), (8, 12)])
def test_a_sector_holds_each_cache_s_block_size(full, window):
    caches = Cache(block_size=full), evolve(WINDOW, block_size=window)
    scenario = windowed(*caches)
    assert scenario.config.caches == caches
    cache = Transformers(scenario.config, None).manager.batch_processor.cache
    sizes = [each.blocks_per_sector * 4 for each in cache.cache_allocators.values()]
    assert sizes == [full or 4, window or 4]
    limit = Transformers.largest_request(evolve(scenario.config, max_model_len=1000))
    assert limit == cache.max_single_request_tokens
    conforming(scenario)


def test_a_ring_is_offloaded_and_copied_back():
    scenario = windowed(Cache(), WINDOW, offload_blocks=16)
    events = conforming(evolve(scenario, config=evolve(scenario.config, num_blocks=9)))
    assert any(batch.copies for batch in events.batches)


@pytest.mark.parametrize(
    ("method", "change", "rule"),
    [
        ("get_write_indices", lambda indices: indices[::-1], "kv-integrity"),
        ("get_read_indices", lambda indices: indices[1::-1] + indices[2:], "kv-integrity"),
        ("get_read_indices", lambda indices: indices[::-1], "no-crash"),
    ],
    ids=["writes", "reads", "sentinels"],
)
def test_a_ring_s_wrong_indices_are_caught(monkeypatch, method, change, rule):
    real = getattr(SlidingAttentionCacheAllocator, method)
    monkeypatch.setattr(SlidingAttentionCacheAllocator, method, lambda *given: change(real(*given)))
    assert new_failure(windowed(Cache(), WINDOW)) == rule


def test_a_token_in_flight_is_reported_after_a_cancel():
    requests = [ScriptedRequest("a", [5], 9, aborts=3), ScriptedRequest("b", [6], 9)]
    steps = conforming(Scenario(evolve(TIGHT, overlap=1), requests)).steps
    assert [len(out.tokens) for out in steps[3].outputs if out.request_id == "a"] == [1]


def test_nothing_is_kept_for_a_request_that_has_ended():
    requests = [ScriptedRequest("a", [5], 2), ScriptedRequest("b", [6], 9, aborts=1)]
    outcome = play(Transformers, Scenario(evolve(TIGHT, num_blocks=3), requests, soak=True))
    assert outcome.violation is None and "no-growth" in outcome.exercised


@pytest.mark.parametrize("name", ["_get_batch_processor", "_generation_loop_body"])
def test_api_drift_is_no_verdict(monkeypatch, name):
    monkeypatch.delattr(continuous_api.ContinuousBatchingManager, name)
    with pytest.raises(AdapterError, match=name):
        play(Transformers, crowd())


def test_a_subclass_starts_from_a_passing_run(tmp_path):
    project = Project(tmp_path)
    project.write(
        "mine.py",
        """
        from stepcheck_adapters.transformers import Transformers

        class Mine(Transformers):
            pass
        """,
    )
    status, output = project.suite("--stepcheck-scenarios=40", "--stepcheck-no-corpus")
    assert status == 0, output
    assert project.with_verdict("known") >= {known.rule for known in Transformers.profile.known}
