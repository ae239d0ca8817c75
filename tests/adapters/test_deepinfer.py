"""The DeepInfer adapter, and the reference's phased policy beside the scheduler that it follows."""

from importlib.util import find_spec

import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

if find_spec("deepinfer") is None:
    pytest.skip("needs DeepInfer: see scripts/engine-env", allow_module_level=True)

from stepcheck_adapters.deepinfer import DeepInfer  # First, because it installs the stand-ins.

# isort: split
from deepinfer._stepcheck import Scheduler
from deepinfer.engine.llm_engine import LLMEngine
from deepinfer.worker import worker

from stepcheck import AdapterError, Config, Executor, Sampled, Scenario
from stepcheck.failures.known import covers
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.reference import PhasedReference
from stepcheck_spec.events import Entered, Ran
from stepcheck_spec.scenario import ScriptedRequest
from tests.events import Events
from tests.project import Project

ROOMY = Config(12, 3, block_size=4, num_blocks=60, max_model_len=48, chunked_prefill=True)
SEEDED = settings(deadline=None, derandomize=True, database=None)


def crowd(**changes):
    config = DeepInfer.fit(evolve(ROOMY, **changes))
    requests = [
        ScriptedRequest(id, [5 + index] * 5, 16, rank=index % config.ranks, arrives=2 * index)
        for index, id in enumerate("abc")
    ]
    return Scenario(config, requests)


def conforming(scenario):
    events = Events()
    assert play(DeepInfer, scenario, events).violation is None
    return events


def is_known(scenario, violation):
    return any(covers(known, scenario, violation) for known in DeepInfer.profile.known)


@pytest.mark.parametrize("known", DeepInfer.profile.known, ids=lambda known: known.scenario.stem)
def test_each_defect_s_scenario_shows_it(known):
    scenario = scenario_file.load(known.scenario)
    assert DeepInfer.fit(scenario.config) == scenario.config
    assert covers(known, scenario, play(DeepInfer, scenario).violation)


def test_a_long_prompt_is_chunked_over_one_block_table():
    events = conforming(Scenario(ROOMY, [ScriptedRequest("a", [5] * 30, 1)]))
    assert [(row.start, len(row.blocks)) for row in events.rows("a")] == [(0, 8), (12, 8), (24, 8)]


@pytest.mark.parametrize("overlap", [0, 1])
@pytest.mark.parametrize("draft_tokens", [0, 2])
def test_preempted_requests_are_recomputed(overlap, draft_tokens):
    limits = {"num_blocks": 10, "max_batch_tokens": 32, "chunked_prefill": False}
    events = conforming(crowd(overlap=overlap, draft_tokens=draft_tokens, **limits))
    assert any(row.start == 0 for id in "abc" for row in events.rows(id)[1:])


@pytest.mark.parametrize("overlap", [0, 1])
def test_drafts_are_both_accepted_and_rejected(overlap):
    events = conforming(crowd(overlap=overlap, draft_tokens=2))
    accepted = {
        len(result.tokens) - 1
        for ran in events.of(Ran)
        for row, result in zip(ran.batch.rows, ran.results, strict=True)
        if row.num_drafts == 2
    }
    assert {0, 2} <= accepted


@pytest.mark.parametrize("overlap", [0, 1])
def test_overlap_runs_one_decode_ahead_of_the_finish(overlap):
    events = conforming(Scenario(evolve(ROOMY, overlap=overlap), [ScriptedRequest("a", [5], 4)]))
    assert len(events.rows("a")) == 4 + overlap


def test_each_request_stops_at_its_own_token():
    scenario = crowd(overlap=1, draft_tokens=2)
    free = conforming(scenario)
    stops = {id: free.outputs(id)[3].tokens[0] for id in "abc"}
    assert len(set(stops.values())) > 1
    requests = [evolve(request, stop_token=stops[request.id]) for request in scenario.requests]
    events = conforming(evolve(scenario, requests=requests))
    assert [events.outputs(id)[-1].finish for id in "abc"] == ["stop"] * 3


def test_an_aborted_decode_gets_no_more_rows():
    events = conforming(Scenario(ROOMY, [ScriptedRequest("a", [5], 9, aborts=2)]))
    assert len(events.rows("a")) == 2


@pytest.mark.parametrize(("prompt", "finish"), [(47, "length"), (49, "rejected")])
def test_an_oversize_request_ends(prompt, finish):
    events = conforming(Scenario(ROOMY, [ScriptedRequest("a", [5] * prompt, 9)]))
    assert events.outputs("a")[-1].finish == finish


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_vote_and_run_placeholders_of_both_kinds(ranks):
    scenario = crowd(ranks=ranks, overlap=1, draft_tokens=1)
    assert {"dp-lockstep", "dp-step-type"} <= play(DeepInfer, scenario).exercised
    events = conforming(scenario)
    assert {entered.rank for entered in events.of(Entered)} == set(range(ranks))
    assert {ran.batch.kind for ran in events.of(Ran) if not ran.batch.rows} == {"prefill", "decode"}


@settings(SEEDED, max_examples=100)
@given(
    st.builds(
        Config,
        *[st.integers(1, 12)] * 5,
        chunked_prefill=st.booleans(),
        overlap=st.integers(0, 2),
        draft_tokens=st.integers(0, 4),
        ranks=st.integers(1, 3),
    )
)
def test_deepinfer_starts_with_whatever_fit_gives(config):
    fitted = DeepInfer.fit(config)
    assert DeepInfer.fit(fitted) == fitted
    assert DeepInfer.largest_request(fitted) >= 2
    DeepInfer(fitted, Executor()).close()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"num_blocks": 13}, "larger than the maximum number of tokens"),
        ({"max_batch_tokens": 3}, "max_num_batched_tokens.* >= .*block_size"),
        ({"chunked_prefill": False}, "smaller than max_model_len"),
    ],
)
def test_fit_changes_what_deepinfer_refuses(changes, words):
    config = evolve(ROOMY, **changes)
    assert DeepInfer.fit(config) != config
    with pytest.raises(AdapterError, match=words):
        DeepInfer(config, Executor())


def test_a_second_leak_is_not_taken_for_the_known_one(monkeypatch):
    monkeypatch.setattr(LLMEngine, "finalize_seq", lambda self, sequence: None)
    violation = play(DeepInfer, crowd()).violation
    assert violation.rule == "reclaim"
    assert not is_known(crowd(), violation)


def test_positions_that_keep_rejected_drafts_are_caught(monkeypatch):
    def optimistic(lengths, queries, *rest, nextn):
        lengths += queries

    monkeypatch.setattr(worker, "compute_seqlens_k_zos", optimistic)
    assert play(DeepInfer, crowd(overlap=1, draft_tokens=2)).violation.rule == "batch-shape"


def test_a_vote_clock_that_drifts_is_caught(monkeypatch):
    def post_schedule(self, outputs):
        self.scheduler.decode_step += outputs.is_empty()

    monkeypatch.setattr(LLMEngine, "post_schedule", post_schedule)
    intervals = {"prefill_attempt_interval": 2, "prefill_any_attempt_interval": 4}
    assert play(DeepInfer, crowd(ranks=2, options=intervals)).violation.rule == "dp-lockstep"


def test_a_check_that_fails_in_the_scheduler_is_its_crash(monkeypatch):
    def free_twice(self, sequence):
        self.scheduler.free_seq(sequence)
        self.scheduler.free_seq(sequence)

    monkeypatch.setattr(LLMEngine, "finalize_seq", free_twice)
    violation = play(DeepInfer, crowd(ranks=2)).violation
    assert violation.rule == "no-crash"
    assert "ref_count corrupted" in violation.message


def test_api_drift_is_no_verdict(monkeypatch):
    monkeypatch.delattr(Scheduler, "get_num_free_gpu_blocks")
    with pytest.raises(AdapterError, match="get_num_free_gpu_blocks"):
        play(DeepInfer, crowd())


def test_a_subclass_starts_from_a_passing_run(tmp_path):
    project = Project(tmp_path)
    source = "from stepcheck_adapters.deepinfer import DeepInfer\nclass Mine(DeepInfer): pass"
    project.write("mine.py", source)
    status, output = project.suite("--stepcheck-scenarios=100")
    assert status == 0, output
    assert project.with_verdict("known") == {"progress", "reclaim"}
    assert {"dp-lockstep", "dp-step-type"} <= project.with_verdict("pass")


class Prefills(Executor):
    """Notes each batch's kind and, for a prefill, its rows."""

    def __init__(self, draft_tokens):
        self.answer = Sampled([2], [3] * draft_tokens)
        self.batches = []

    def run(self, batch):
        rows = batch.rows if batch.kind == "prefill" else ()
        chunks = [(row.request_id, row.start, len(row.tokens)) for row in rows]
        self.batches.append((batch.rank, batch.kind, chunks))
        return [self.answer] * len(batch.rows)


def batches(engine_class, config, requests, steps, **options):
    executor = Prefills(config.draft_tokens)
    engine = engine_class(evolve(config, options=options), executor)
    for step in range(steps):
        for request in requests:
            if request.arrives == step:
                engine.submit(request.plain())
            if request.aborts == step:
                engine.abort(request.id)
        engine.step()
    return executor.batches


def side_by_side(config, requests, steps, all_interval=1, any_interval=1):
    theirs = {
        "prefill_attempt_interval": all_interval,
        "prefill_any_attempt_interval": any_interval,
    }
    ours = {"all_interval": all_interval, "any_interval": any_interval}
    return (
        batches(DeepInfer, config, requests, steps, **theirs),
        batches(PhasedReference, config, requests, steps, **ours),
    )


@st.composite
def without_pressure(draw):
    """Every request has a seat and blocks. Only the budget and the votes hold it back."""
    seats, drafts = draw(st.integers(2, 8)), draw(st.integers(0, 2))
    config = Config(
        max_batch_tokens=max(4, seats * (1 + drafts)) + draw(st.integers(0, 8)),
        max_batch_requests=seats,
        block_size=4,
        num_blocks=200,
        max_model_len=48,
        chunked_prefill=draw(st.booleans()),
        overlap=draw(st.integers(0, 1)),
        draft_tokens=drafts,
        ranks=draw(st.integers(1, 3)),
    )
    config, requests = DeepInfer.fit(config), []
    largest = min(DeepInfer.largest_request(config), config.max_batch_tokens * 3)
    for index in range(seats):
        prompt = draw(st.integers(1, largest - 1))
        max_tokens = draw(st.integers(1, largest - prompt))
        rank, arrives = draw(st.integers(0, config.ranks - 1)), draw(st.integers(0, 15))
        requests.append(
            ScriptedRequest(str(index), [5] * prompt, max_tokens, rank=rank, arrives=arrives)
        )
    return config, requests


@settings(SEEDED, max_examples=100)
@given(without_pressure(), st.integers(1, 6), st.integers(1, 8))
def test_the_phased_policy_picks_deepinfer_s_step_types(case, all_interval, any_interval):
    theirs, ours = side_by_side(*case, 40, all_interval, any_interval)
    assert ours == theirs
    assert {kind for _, kind, _ in theirs} == {"prefill", "decode"}


def test_they_agree_at_the_default_intervals():
    requests = [
        ScriptedRequest(id, [5] * 20, 9, rank=rank, arrives=arrives)
        for id, rank, arrives in [("a", 0, 1), ("b", 1, 1), ("c", 0, 80)]
    ]
    theirs, ours = side_by_side(evolve(ROOMY, ranks=2), requests, 180, 70, 100)
    assert ours == theirs
    kinds = [kind for rank, kind, _ in theirs if rank == 0]
    assert [step for step, kind in enumerate(kinds) if kind == "prefill"] == [70, 71, 172]


@pytest.mark.parametrize(
    ("requests", "theirs", "ours"),
    [
        ([ScriptedRequest("a", [5], 1), ScriptedRequest("b", [5], 1)], "pdp", "ppd"),
        ([ScriptedRequest("a", [5], 1, aborts=0)], "pdd", "ddd"),
        ([ScriptedRequest("a", [5] * 49, 1)], "pdd", "ddd"),
    ],
    ids=["a seat is handed on", "an abort before the start", "a prompt that never fits"],
)
def test_where_the_reference_departs_without_memory_pressure(requests, theirs, ours):
    runs = side_by_side(evolve(ROOMY, max_batch_requests=1), requests, 3)
    assert ["".join(kind[0] for _, kind, _ in run) for run in runs] == [theirs, ours]
