"""The lmdeploy adapter, against whichever lmdeploy is installed."""

import gc
from importlib.util import find_spec

import pytest
from attrs import evolve

if find_spec("lmdeploy") is None:
    pytest.skip("needs lmdeploy: see scripts/engine-env", allow_module_level=True)

from lmdeploy.messages import PytorchEngineConfig
from lmdeploy.pytorch.engine import inputs_maker
from lmdeploy.pytorch.engine.request import RequestManager
from lmdeploy.pytorch.model_inputs import ModelInputs
from lmdeploy.pytorch.paging import Scheduler
from lmdeploy.pytorch.paging.block_manager.default_block_manager import DefaultBlockManager

from stepcheck import AdapterError, Config, Scenario, check
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.lmdeploy import LMDeploy
from stepcheck_spec.scenario import Pause, ScriptedRequest
from tests.events import Events

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")

TIGHT = Config(
    16, 3, block_size=16, num_blocks=5, max_model_len=64, chunked_prefill=True, overlap=1
)
PROMPT = range(5, 25)
PAIR = Scenario(TIGHT, [ScriptedRequest("a", PROMPT, 20), ScriptedRequest("b", range(40, 50), 30)])


def conforming(scenario):
    events = Events()
    assert play(LMDeploy, scenario, events).violation is None
    return events


def finish(events, request_id):
    return events.outputs(request_id)[-1].finish


@pytest.mark.parametrize("known", LMDeploy.profile.known, ids=lambda known: known.scenario.stem)
def test_each_defect_shows_and_its_own_cure_mends_it(known):
    scenario = scenario_file.load(known.scenario)
    assert LMDeploy.fit(scenario.config) == scenario.config
    assert play(LMDeploy, scenario).violation.rule == known.rule
    assert check(LMDeploy, scenario).known == known


@pytest.mark.parametrize("sleeps", [False, True])
def test_an_abort_between_chunks_does_harm_only_before_the_first_decode_or_after_a_sleep(sleeps):
    requests = [
        ScriptedRequest("a", [5], 1),
        ScriptedRequest("b", range(2, 50), 1, arrives=10, aborts=11),
        ScriptedRequest("c", [5], 1, arrives=15),
    ]
    scenario = Scenario(TIGHT, requests, pauses=[Pause(4, "abort")] * sleeps)
    assert bool(play(LMDeploy, scenario).violation) == sleeps


def test_a_prompt_is_chunked_and_a_full_pool_preempts():
    config = evolve(TIGHT, num_blocks=4, options={"prefill_interval": 1})
    events = conforming(evolve(PAIR, config=config))
    assert [(row.start, len(row.tokens)) for row in events.rows("a")[:2]] == [(0, 16), (16, 4)]
    assert any(row.start == 0 for id in "ab" for row in events.rows(id)[1:])


def test_a_run_repeats_though_the_engine_reads_the_clock_and_addresses():
    requests = [ScriptedRequest(id, range(at, at + 40), 2) for at, id in enumerate("abcd", 2)]
    scenario = Scenario(evolve(TIGHT, prefix_cache=True), requests)
    first, *others = (conforming(scenario).batches for _ in range(6))
    assert all(batches == first for batches in others)


def test_a_row_is_launched_before_the_last_result_is_known():
    events = conforming(Scenario(TIGHT, [ScriptedRequest("a", [5], 1)]))
    assert [row.start for row in events.rows("a")] == [0, 1]


@pytest.mark.parametrize(("namespace", "start"), [(None, 16), ("other", 0)])
def test_a_prefix_is_shared_only_within_an_adapter(namespace, start):
    second = ScriptedRequest("b", PROMPT, 1, arrives=6, namespace=namespace)
    scenario = Scenario(evolve(TIGHT, prefix_cache=True), [ScriptedRequest("a", PROMPT, 1), second])
    assert conforming(scenario).rows("b")[0].start == start


@pytest.mark.parametrize("aborts", [0, 5], ids=["waiting", "decoding"])
def test_an_abort_ends_a_request(aborts):
    events = conforming(Scenario(TIGHT, [ScriptedRequest("a", PROMPT, 20, aborts=aborts)]))
    assert finish(events, "a") == "aborted"
    assert bool(events.rows("a")) == bool(aborts)


@pytest.mark.parametrize(
    ("prompt", "blocks", "reason"), [(60, 5, "length"), (64, 5, "rejected"), (40, 3, "rejected")]
)
def test_an_oversize_request_ends(prompt, blocks, reason):
    request = ScriptedRequest("a", range(2, 2 + prompt), 10)
    assert finish(conforming(Scenario(evolve(TIGHT, num_blocks=blocks), [request])), "a") == reason


def test_sleep_ends_what_is_open_and_a_newcomer_is_served_after_it():
    requests = [ScriptedRequest("a", PROMPT, 20), ScriptedRequest("b", PROMPT, 2, arrives=6)]
    events = conforming(Scenario(TIGHT, requests, pauses=[Pause(4, "abort", lasts=4, reset=True)]))
    assert (finish(events, "a"), finish(events, "b")) == ("aborted", "length")
    assert any(step.paused_ranks for step in events.steps)


@pytest.mark.parametrize("size", [1, 15, 16, 17, 32, 48])
def test_fit_changes_a_block_size_only_if_start_up_refuses_it(size):
    config = LMDeploy.fit(evolve(TIGHT, block_size=size, options={"small_kernel_blocks": True}))
    if config.block_size != size:
        with pytest.raises(AssertionError, match="block_size"):
            PytorchEngineConfig(block_size=size, kernel_block_size=16)
    conforming(evolve(PAIR, config=config))


@pytest.mark.parametrize("blocks", [2, 5, 9])
def test_the_largest_request_is_the_engine_s_own_limit(blocks):
    config, threshold = evolve(TIGHT, num_blocks=blocks), gc.get_threshold()
    adapter = LMDeploy(config, None)
    adapter.close()
    assert adapter.engine.max_session_len == LMDeploy.largest_request(config)
    assert gc.get_threshold() == threshold


@pytest.mark.parametrize("interval", [1, 16])
def test_a_leak_is_caught_and_not_excused(monkeypatch, interval):
    monkeypatch.setattr(DefaultBlockManager, "free", lambda _, seq: seq.logical_blocks.reset())
    config = evolve(TIGHT, num_blocks=40, options={"prefill_interval": interval})
    with pytest.raises(AssertionError, match="reclaim broken"):
        check(LMDeploy, evolve(PAIR, config=config))


def test_rows_come_from_what_the_agent_keeps(monkeypatch):
    step = ModelInputs.step
    monkeypatch.setattr(ModelInputs, "step", lambda self, ids, by: step(self, ids, by - 1))
    assert play(LMDeploy, PAIR).violation.rule == "batch-shape"


def test_the_kernel_s_table_is_read_whole(monkeypatch):
    def first_parts_only(self, table):
        return (2 * table).repeat_interleave(2, dim=1)

    maker = inputs_maker.InputsMakerAsync
    monkeypatch.setattr(maker, "_map_to_kernel_block_offsets", first_parts_only)
    config = evolve(TIGHT, block_size=32, options={"small_kernel_blocks": True})
    assert (
        "not made of whole blocks" in play(LMDeploy, evolve(PAIR, config=config)).violation.message
    )


@pytest.mark.parametrize("method", ["add_session", "schedule_running", "end_session"])
def test_an_exception_in_any_task_is_the_engine_s_crash(monkeypatch, method):
    monkeypatch.setattr(Scheduler, method, lambda *_, **__: 1 / 0)
    violation = play(LMDeploy, PAIR).violation
    assert (violation.rule, "ZeroDivisionError" in violation.message) == ("no-crash", True)


def test_api_drift_is_no_verdict(monkeypatch):
    monkeypatch.delattr(RequestManager, "create_loop_task")
    with pytest.raises(AdapterError, match="does not match lmdeploy"):
        play(LMDeploy, PAIR)
