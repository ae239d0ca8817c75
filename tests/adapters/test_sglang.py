"""The SGLang adapter, against whichever SGLang is installed."""

import multiprocessing
import os
import sys
import threading
from importlib.metadata import version
from importlib.util import find_spec

import pytest
from attrs import evolve
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

if find_spec("sglang") is None:
    pytest.skip("needs SGLang: see scripts/engine-env", allow_module_level=True)

from stepcheck_adapters.sglang import SGLang  # First, because it keeps SGLang off the network.

# isort: split
import psutil
import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components.dp_attn import SchedulerDPAttnAdapter
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator

from stepcheck import AdapterError, Config, Executor, Scenario, check
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.sglang.runner import Runner
from stepcheck_spec.cache_records import Cache
from stepcheck_spec.events import Entered, Ran
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.pools import all_free
from stepcheck_spec.scenario import ScriptedRequest
from tests.events import Events
from tests.project import Project

TIGHT = Config(4, 3, block_size=2, num_blocks=14, max_model_len=28, chunked_prefill=True)
HOPEFUL = {"ignore_eos": False, "clip_max_new_tokens_estimation": 1}
SECOND_CACHES = [
    Cache(kind="window", span=3),
    Cache(kind="window", span=9, num_blocks=5),
    Cache(kind="state"),
    Cache(kind="state", block_size=5, num_blocks=7),
]

has_the_defects = pytest.mark.skipif(version("sglang") != "1.0.1", reason="they are 1.0.1's")


def restarted(events):
    return {id for id in "abc" if any(row.start == 0 for row in events.rows(id)[1:])}


def crowd(**changes):
    """Three ever more urgent requests with one prompt, which together outgrow the pool."""
    requests = [
        ScriptedRequest(id, [5, 6, 7, 8, 9], 9, priority=-20 * index, arrives=3 * index)
        for index, id in enumerate("abc")
    ]
    return Scenario(SGLang.fit(evolve(TIGHT, **changes)), requests)


def conforming(scenario):
    events = Events()
    assert play(SGLang, scenario, events).violation is None
    return events


def with_scheduler(scheduler):
    return type("Custom", (SGLang,), {"scheduler_cls": scheduler})


@has_the_defects
@pytest.mark.parametrize("entry", SGLang.profile.known, ids=lambda entry: entry.scenario.stem)
def test_each_defect_shows_and_its_own_cure_mends_it(entry):
    scenario = scenario_file.load(entry.scenario)
    assert SGLang.fit(scenario.config) == scenario.config
    assert check(SGLang, scenario).known == entry


def test_a_prompt_is_chunked_and_mixed_with_decodes_on_request():
    plain = conforming(crowd(num_blocks=40))
    mixed = conforming(crowd(num_blocks=40, options={"enable_mixed_chunk": True}))
    assert [row.start for row in plain.rows("a")[:3]] == [0, 4, 5]
    assert {ran.batch.kind for ran in plain.of(Ran)} == {"prefill", "decode"}
    assert "mixed" in {ran.batch.kind for ran in mixed.of(Ran)}


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("block_size", [1, 2])
def test_a_full_pool_retracts_a_request_which_resumes(overlap, block_size):
    pool = {"block_size": block_size, "num_blocks": 22 // block_size}
    assert restarted(conforming(crowd(overlap=overlap, options=HOPEFUL, **pool)))


@pytest.mark.parametrize("priority", [False, True])
def test_an_urgent_request_takes_the_seat(priority):
    events = conforming(crowd(priority=priority, max_batch_requests=1))
    assert ("a" in restarted(events)) == priority


@pytest.mark.parametrize("overlap", [0, 1])
def test_with_overlap_a_row_is_launched_past_a_stop_token(overlap):
    config = evolve(TIGHT, overlap=overlap)
    first, *_ = conforming(Scenario(config, [ScriptedRequest("a", [5], 9)])).outputs("a")
    events = conforming(Scenario(config, [ScriptedRequest("a", [5], 9, first.tokens[0])]))
    assert [output.finish for output in events.outputs("a")] == ["stop"]
    assert len(events.rows("a")) == 1 + overlap


@pytest.mark.parametrize(("namespace", "start"), [(None, 4), ("other", 0)])
def test_a_prefix_is_shared_only_within_a_namespace(namespace, start):
    scenario = crowd(prefix_cache=True)
    first, second, _ = scenario.requests
    events = conforming(evolve(scenario, requests=[first, evolve(second, namespace=namespace)]))
    assert events.rows("b")[0].start == start


@pytest.mark.parametrize("retract", [False, True])
def test_a_reset_under_load_succeeds_only_by_retracting(retract):
    scenario = crowd(prefix_cache=True, overlap=1, options={"retract_on_reset": retract})
    events = conforming(evolve(scenario, cache_resets=[4]))
    assert events.of(CacheReset) == [CacheReset(retract)]


@pytest.mark.parametrize("aborts", [0, 1, 3], ids=["waiting", "between chunks", "decoding"])
def test_an_abort_ends_a_request(aborts):
    events = conforming(Scenario(TIGHT, [ScriptedRequest("a", [5] * 6, 9, aborts=aborts)]))
    assert events.outputs("a")[-1].finish == "aborted"
    assert len(events.rows("a")) <= aborts + 1


@pytest.mark.parametrize(
    ("prompt", "max_tokens", "finish"),
    [(20, 8, "length"), (20, 9, "rejected"), (23, 1, "rejected")],
)
def test_an_oversize_request_ends(prompt, max_tokens, finish):
    request = ScriptedRequest("a", [5] * prompt, max_tokens)
    events = conforming(Scenario(evolve(TIGHT, options=HOPEFUL), [request]))
    assert events.outputs("a")[-1].finish == finish


@pytest.mark.parametrize(("ranks", "overlap"), [(2, 0), (2, 1), (3, 1)])
def test_an_idle_rank_gathers_and_runs_placeholders(ranks, overlap):
    scenario = crowd(ranks=ranks, overlap=overlap, options={"enable_prefill_delayer": ranks > 2})
    requests = [scenario.requests[0], ScriptedRequest("d", [5], 2, rank=1, arrives=4)]
    events = conforming(evolve(scenario, requests=requests))
    assert any(ran.batch.rank == 1 and not ran.batch.rows for ran in events.of(Ran))
    entered = {(entered.rank, entered.name) for entered in events.of(Entered)}
    assert entered == {
        (rank, name) for rank in range(ranks) for name in ("all-gather", "broadcast")
    }


def test_a_run_leaves_nothing_behind_for_the_next():
    process = psutil.Process()
    scenario = crowd(prefix_cache=True, overlap=1)
    before = conforming(scenario).seen, threading.active_count(), process.children()
    conforming(crowd(ranks=2, block_size=1, num_blocks=22, priority=True, options=HOPEFUL))
    assert (conforming(scenario).seen, threading.active_count(), process.children()) == before


@settings(max_examples=50, phases=[Phase.generate], deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        Config,
        *[st.integers(1, 12)] * 5,
        *[st.booleans()] * 3,
        overlap=st.integers(0, 2),
        ranks=st.integers(1, 2),
        caches=st.sampled_from([(), *([each] for each in SECOND_CACHES)]),
        options=st.fixed_dictionaries(
            {name: st.sampled_from(values) for name, values in SGLang.profile.options.items()}
        ),
    )
)
def test_sglang_starts_with_whatever_fit_gives_and_has_that_pool(config):
    fitted = SGLang.fit(config)
    assert SGLang.fit(fitted) == fitted
    engine = SGLang(fitted, Silent())
    assert all_free(fitted, engine.step())
    assert engine._ranks[0].scheduler.max_running_requests == fitted.max_batch_requests
    engine.close()


class Silent(Executor):
    def run(self, batch):
        return []


def test_a_config_that_sglang_refuses_is_not_played():
    with pytest.raises(AdapterError, match="divisible by page_size"):
        SGLang(evolve(TIGHT, max_batch_tokens=3), Executor())


class Spendthrift(Scheduler):
    def init_chunked_prefill(self):
        super().init_chunked_prefill()
        self.chunked_prefill_size += self.page_size


@pytest.mark.parametrize("scheduler", [Spendthrift, f"{__name__}.Spendthrift"])
def test_a_custom_scheduler_is_the_one_that_is_judged(scheduler):
    assert play(with_scheduler(scheduler), crowd()).violation.rule == "token-budget"


def test_a_custom_scheduler_may_vote_or_is_told_why_not():
    totals = []

    class Voting(Scheduler):
        def ingest_requests(self):
            vote = torch.tensor([self.tp_group.rank + 1])
            torch.distributed.all_reduce(vote, group=self.tp_cpu_group)
            totals.append(vote.item())
            return super().ingest_requests()

    class Sending(Scheduler):
        def ingest_requests(self):
            torch.distributed.send(torch.zeros(1), group_dst=1, group=self.tp_cpu_group)

    scenario = Scenario(evolve(TIGHT, ranks=2), [])
    assert play(with_scheduler(Voting), scenario).violation is None
    assert set(totals) == {3}
    with pytest.raises(AdapterError, match="only these collectives"):
        play(with_scheduler(Sending), scenario)


def test_a_page_that_is_handed_out_twice_is_caught(monkeypatch):
    clear = PagedTokenToKVPoolAllocator.clear

    def clear_badly(self):
        clear(self)
        self.free_pages[1] = self.free_pages[0]

    monkeypatch.setattr(PagedTokenToKVPoolAllocator, "clear", clear_badly)
    assert play(SGLang, crowd()).violation.rule == "kv-integrity"


@pytest.mark.parametrize(
    ("change", "rule"),
    [
        (lambda batch: batch.positions[1:].add_(1), "batch-shape"),
        (lambda batch: setattr(batch, "out_cache_loc", batch.out_cache_loc.repeat(2)), "no-crash"),
    ],
    ids=["a later position", "a surplus of slots"],
)
def test_every_input_of_a_batch_is_read(monkeypatch, change, rule):
    forward = Runner.forward

    def changed(self, batch, **keywords):
        change(batch)
        return forward(self, batch, **keywords)

    monkeypatch.setattr(Runner, "forward", changed)
    assert play(SGLang, crowd()).violation.rule == rule


def test_a_finished_request_reports_its_hits_and_retractions():
    hits = conforming(crowd(prefix_cache=True, num_blocks=40)).steps
    assert sum(step.counters.prefix_hits for step in hits) == 8
    events = conforming(crowd(num_blocks=11, options=HOPEFUL))
    assert sum(step.counters.preemptions for step in events.steps) >= len(restarted(events)) > 0


def test_nothing_is_kept_for_an_aborted_request():
    requests = [ScriptedRequest("a", [5], 2, aborts=0), ScriptedRequest("b", [6] * 9, 1, aborts=0)]
    outcome = play(SGLang, Scenario(SGLang.fit(evolve(TIGHT, num_blocks=4)), requests, soak=True))
    assert outcome.violation is None and "no-growth" in outcome.exercised


def test_a_rank_that_skips_the_gather_is_caught(monkeypatch):
    gather = SchedulerDPAttnAdapter.prepare_mlp_sync_batch
    monkeypatch.setattr(
        SchedulerDPAttnAdapter,
        "prepare_mlp_sync_batch",
        lambda self, batch: batch and gather(self, batch),
    )
    assert play(SGLang, crowd(ranks=2)).violation.rule == "dp-lockstep"


def test_another_stall_is_not_excused(monkeypatch):
    monkeypatch.setenv("SGLANG_ENABLE_RUNNING_REQS_CHECK", "0")  # Or SGLang would notice first.
    add = Scheduler._add_request_to_queue
    monkeypatch.setattr(
        Scheduler,
        "_add_request_to_queue",
        lambda self, request, is_retracted=False: is_retracted or add(self, request),
    )
    scenario = crowd(num_blocks=11, options=HOPEFUL)
    with pytest.raises(AssertionError, match="progress broken"):
        check(SGLang, scenario)


@pytest.mark.parametrize("method", ["init_running_status", "handle_generate_request", "run_batch"])
def test_an_exception_in_the_scheduler_is_its_crash(method):
    def broken(self, *args, **kwargs):
        return self.no_such_attribute

    engine = with_scheduler(type("Broken", (Scheduler,), {method: broken}))
    assert play(engine, crowd(ranks=2)).violation.rule == "no-crash"


@pytest.mark.parametrize(
    ("owner", "name"), [(Scheduler, "run_event_loop"), (Runner, "preloaded_weights_bytes")]
)
def test_api_drift_is_no_verdict(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(AdapterError, match="does not match"):
        play(SGLang, crowd())


SUBCLASS = """
from stepcheck_adapters.sglang import SGLang
from sglang.srt.managers.scheduler import Scheduler


class MyScheduler(Scheduler):
    pass


class Mine(SGLang):
    scheduler_cls = MyScheduler
"""


@has_the_defects
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_subclass_starts_from_a_passing_run(tmp_path):
    project = Project(tmp_path)
    project.write("mine.py", SUBCLASS)

    def suite():
        os.chdir(tmp_path)
        flags = ["--engine=mine.py:Mine", "--stepcheck-scenarios=8", "--stepcheck-no-corpus"]
        sys.exit(pytest.main(["conformance", "--import-mode=importlib", *flags]))

    # A new interpreter would spend longer on importing SGLang than all these tests take.
    child = multiprocessing.get_context("fork").Process(target=suite)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert project.with_verdict("known") == {known.rule for known in SGLang.profile.known}


@pytest.mark.parametrize("belief", ["is_extend_in_batch", "global_num_tokens"])
def test_a_rank_that_ignores_what_was_gathered_is_caught(monkeypatch, belief):
    from sglang.srt.managers.scheduler_components.dp_attn import MLPSyncBatchInfo

    config = SGLang.fit(Config(8, 2, 1, 40, 30, chunked_prefill=True, ranks=2))
    late = ScriptedRequest("b", range(10, 17), 2, rank=1, arrives=2)
    scenario = Scenario(config, [ScriptedRequest("a", [7, 8, 9], 6), late])
    outcome = play(SGLang, scenario)
    assert outcome.violation is None and "dp-step-type" in outcome.exercised
    gather = MLPSyncBatchInfo.all_gather

    def on_its_own(self, *arguments, **keywords):
        own = {"is_extend_in_batch": self.is_extend_in_batch}
        own["global_num_tokens"] = [max(self.num_tokens, 1)] * 2
        gather(self, *arguments, **keywords)
        setattr(self, belief, own[belief])

    monkeypatch.setattr(MLPSyncBatchInfo, "all_gather", on_its_own)
    assert play(SGLang, scenario).violation.rule == "dp-step-type"
