"""The vLLM adapter, against whichever vLLM is installed."""

import sys
from importlib.metadata import version

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

from stepcheck import AdapterError, Config, Executor, Scenario, check
from stepcheck.cli.scaffold import scaffold
from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.failures.known import is_in_release
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters import defects
from stepcheck_adapters.origins import origins_of
from stepcheck_adapters.vllm import VLLM
from stepcheck_adapters.vllm.executor import Layers, ModelExecutor
from stepcheck_spec.events import Entered, Ran, Stepped
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.scenario import Pause, ScriptedRequest
from tests.adapters.vllm.support import TIGHT, conforming, crowd, with_scheduler
from tests.conformance.workload.support import simulate
from tests.project import Project

DEFECTS = {
    "0.27.1": {
        "vllm-0.27.1-negative-token-count": "batch-shape",
        "vllm-0.27.1-draft-padding-cut": "batch-shape",
    },
    "0.35.0": {
        "vllm-0.27.1-negative-token-count": None,
        "vllm-0.35.0-draft-padding-assertion": "no-crash",
        "vllm-0.35.0-draft-padding-stall": "progress",
        "vllm-0.35.0-second-eos-ignored": "output",
        "vllm-0.35.0-unwritten-prefix-hit": "kv-integrity",
    },
}


@pytest.mark.parametrize(("name", "rule"), DEFECTS.get(version("vllm"), {}).items())
def test_the_corpus_shows_this_release_s_defects(name, rule):
    scenario = scenario_file.load(defects.FOLDER / f"{name}.json")
    assert VLLM.fit(scenario.config) == scenario.config
    violation = play(VLLM, scenario).violation
    assert (violation and violation.rule) == rule


@pytest.mark.parametrize("overlap", [0, 1, 2])
@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_preempted_requests_resume(overlap, draft_tokens):
    events = conforming(crowd(overlap=overlap, draft_tokens=draft_tokens))
    assert any(row.start == 0 for id in "abc" for row in events.rows(id)[1:])


@pytest.mark.parametrize("overlap", [0, 1])
def test_drafts_are_both_accepted_and_rejected(overlap):
    events = conforming(crowd(overlap=overlap, draft_tokens=2, num_blocks=40))
    accepted = {
        len(result.tokens) - 1
        for ran in events.of(Ran)
        for row, result in zip(ran.batch.rows, ran.results, strict=True)
        if row.num_drafts == 2
    }
    assert {0, 2} <= accepted


@pytest.mark.parametrize(("namespace", "start"), [(None, 4), ("other", 0)])
def test_a_prefix_is_shared_only_within_a_namespace(namespace, start):
    scenario = crowd(prefix_cache=True)
    first, second, _ = scenario.requests
    events = conforming(evolve(scenario, requests=[first, evolve(second, namespace=namespace)]))
    assert events.rows("b")[0].start == start


@pytest.mark.parametrize("preempt", [False, True])
def test_a_reset_under_load_succeeds_only_by_preempting(preempt):
    scenario = crowd(prefix_cache=True, overlap=1, options={"reset_running_requests": preempt})
    events = conforming(evolve(scenario, cache_resets=[3]))
    assert events.of(CacheReset) == [CacheReset(preempt)]


@pytest.mark.parametrize(("during_forward", "rows"), [(False, 2), (True, 3)])
def test_an_abort_lands_before_or_during_a_forward_pass(during_forward, rows):
    config = evolve(TIGHT, options={"abort_during_forward": during_forward})
    events = conforming(Scenario(config, [ScriptedRequest("a", [5], 9, aborts=2)]))
    assert len(events.rows("a")) == rows


@pytest.mark.parametrize(("prompt", "finish"), [(19, "length"), (20, "rejected")])
def test_an_oversize_request_ends(prompt, finish):
    events = conforming(Scenario(TIGHT, [ScriptedRequest("a", [5] * prompt, 9)]))
    outputs = [output for stepped in events.of(Stepped) for output in stepped.step.outputs]
    assert [output.finish for output in outputs if output.request_id == "a"] == [finish]


@pytest.mark.parametrize("overlap", [0, 1])
def test_an_idle_rank_runs_placeholders_and_votes(overlap):
    scenario = crowd(ranks=2, overlap=overlap)
    late = ScriptedRequest("d", [5], 2, rank=1, arrives=100)
    events = conforming(evolve(scenario, requests=[*scenario.requests, late]))
    assert any(ran.batch.rank == 1 and not ran.batch.rows for ran in events.of(Ran))
    assert {entered.rank for entered in events.of(Entered)} == {0, 1}


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(
    st.builds(
        Config,
        *[st.integers(1, 12)] * 5,
        *[st.booleans()] * 3,
        overlap=st.integers(0, 4),
        draft_tokens=st.integers(0, 4),
        ranks=st.integers(1, 3),
        options=st.fixed_dictionaries(
            {name: st.sampled_from(values) for name, values in VLLM.profile.options.items()}
        ),
    )
)
def test_vllm_starts_with_whatever_fit_gives(config):
    fitted = VLLM.fit(config)
    assert VLLM.fit(fitted) == fitted
    VLLM(fitted, Executor()).close()


def test_a_config_that_vllm_refuses_is_not_played():
    with pytest.raises(AdapterError, match="max_num_seqs"):
        VLLM(evolve(TIGHT, max_batch_requests=9), Executor())


def test_a_custom_scheduler_is_the_one_that_is_judged():
    class Spendthrift(Scheduler):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.max_num_scheduled_tokens += 1
            self.scheduler_config.max_num_batched_tokens += 1

    assert play(with_scheduler(Spendthrift), crowd()).violation.rule == "token-budget"


@pytest.mark.parametrize("method", ["__init__", "add_request", "schedule"])
def test_an_exception_in_the_scheduler_is_its_crash(method):
    def broken(self, *args, **kwargs):
        if method == "__init__" and kwargs["block_size"] != TIGHT.block_size:
            return Scheduler.__init__(self, *args, **kwargs)  # Or it could not start at all.
        return self.no_such_attribute

    engine = with_scheduler(type("Broken", (Scheduler,), {method: broken}))
    assert play(engine, crowd()).violation.rule == "no-crash"


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (EngineCore, "preprocess_add_request"),
        (ModelExecutor, "execute_model"),
        (Layers, "determine_available_memory"),
    ],
)
def test_api_drift_is_no_verdict(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(AdapterError, match=name):
        play(VLLM, crowd())


def test_the_template_s_scheduler_runs_with_and_without_overlap(tmp_path):
    adapter, *_ = scaffold(tmp_path, "mine", "vllm", None)
    engine = find_engine("mine", tmp_path)
    scenarios = [crowd(), crowd(overlap=1)]
    assert [play(engine, each).violation for each in scenarios] == [None, None]

    edited = (tmp_path / adapter).read_text().replace("return super().schedule", "1 / 0  # ")
    (tmp_path / "edited.py").write_text(edited)
    engine = find_engine("edited.py:MyEngine", tmp_path)
    assert all("ZeroDivisionError" in play(engine, each).violation.message for each in scenarios)


SUBCLASS = """
from stepcheck_adapters.vllm import VLLM
from vllm.v1.core.sched.scheduler import Scheduler


class ForgetsTheSalt(Scheduler):
    def add_request(self, request):
        request.cache_salt, request.block_hashes = None, []
        request.update_block_hashes()
        super().add_request(request)


class Leaky(VLLM):
    scheduler_cls = ForgetsTheSalt
"""


@pytest.mark.skipif(version("vllm") != "0.35.0", reason="the defects are those of 0.35.0")
def test_a_subclass_starts_from_a_passing_run_and_a_new_bug_still_fails(tmp_path):
    project = Project(tmp_path)
    project.write("mine.py", SUBCLASS)
    assert project.run("stepcheck", "init", "plain", "--template=vllm")[0] == 0
    status, output = project.suite("--stepcheck-scenarios=500", engine="plain")
    assert status == 0, output
    assert project.with_verdict("known") >= {"kv-integrity", "no-crash", "output", "progress"}
    assert project.suite("--stepcheck-scenarios=100", engine="mine.py:Leaky")[0] == 1
    assert "kv-integrity" in project.with_verdict("fail")


@pytest.mark.parametrize("mode", ["keep", "abort", "wait"])
@pytest.mark.parametrize("changes", [{}, {"overlap": 1, "draft_tokens": 2}, {"ranks": 2}])
def test_a_pause_completes_and_new_weights_void_the_cache(mode, changes):
    scenario = crowd(prefix_cache=True, options={"reset_running_requests": True}, **changes)
    events = conforming(evolve(scenario, pauses=[Pause(2, mode, lasts=2, reset=True)]))
    ranks = tuple(range(scenario.config.ranks))
    assert sum(step.paused_ranks == ranks for step in events.steps) == 3
    assert events.of(CacheReset) == [CacheReset(True)]
    assert events.outputs("a")[-1].finish == ("aborted" if mode == "abort" else "length")


def test_a_core_in_its_own_process_stops_at_the_second_end_of_sequence_token():
    scenario = scenario_file.load(defects.FOLDER / "vllm-0.35.0-second-eos-ignored.json")
    events = conforming(evolve(scenario, config=evolve(scenario.config, options={})))
    assert events.outputs("a")[-1].finish == "stop"


@pytest.mark.parametrize("known", VLLM.profile.known, ids=lambda known: known.scenario.stem)
def test_each_defect_shows_on_the_releases_that_it_names_and_its_cure_mends_it(known):
    target = Target("vllm", VLLM)
    scenario = target.adapt(scenario_file.load(known.scenario))
    shows = not target.lacks(scenario) and check(VLLM, scenario).known == known
    assert shows == is_in_release(known, origins_of(VLLM))


CACHES_TOO_MUCH = """
from attrs import evolve
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_adapters.vllm import VLLM
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

class Eager(Scheduler):
    def _preempt_request(self, request, *args, **kwargs):
        # The newest token has no KV yet.
        manager = self.kv_cache_manager
        slots = len(manager.get_block_ids(request.request_id)[0]) * self.block_size
        manager.cache_blocks(request, min(request.num_tokens, slots))
        super()._preempt_request(request, *args, **kwargs)

class Mine(VLLM):
    def __init__(self, config, executor):
        both = type("Both", (AsyncScheduler, Eager), {})
        self.scheduler_cls = both if config.overlap else Eager
        super().__init__(config, executor)

    @classmethod
    def fit(cls, config):
        return super().fit(evolve(config, priority=True, prefix_cache=True))

    # The bug is written for one cache. With drafts, its false hits also lead into a known stall.
    features = VLLM.profile.features - {*CACHE_FEATURES, "media", "drafts"}
    profile = evolve(VLLM.profile, features=features)
"""


@pytest.mark.parametrize("flags", [[], [f"--stepcheck-python={sys.executable}"]])
def test_a_bug_of_a_subclass_does_not_hide_under_a_known_defect(tmp_path, flags):
    project = Project(tmp_path)
    project.write("mine.py", CACHES_TOO_MUCH)
    status, output = project.suite("--stepcheck-scenarios=800", "--stepcheck-no-corpus", *flags)
    assert (status, project.with_verdict("fail")) == (1, {"kv-integrity"}), output
    assert all(cause["excused_by"] == "cure" for cause in project.report()["known"])


def test_a_workload_is_played_with_vllm_s_defaults_and_overlap_costs_no_batch(tmp_path):
    """The first batch has the whole budget: 20 + 0.05 * 8,192 ms."""
    file = tmp_path / "w.csv"
    file.write_text("arrived_at,num_prefill_tokens,num_decode_tokens\n0,8000,9\n0,8000,9\n")
    own, without = (simulate(file, engine=name) for name in ("vllm", "vllm@overlap=0"))
    assert (own["config"]["overlap"], own["config"]["prefix_cache"]) == (1, True)
    assert own["first_token_median"] == without["first_token_median"] == 0.43
    assert own["tokens_per_second"] > without["tokens_per_second"]
