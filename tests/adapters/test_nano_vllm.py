"""The nano-vllm adapter, against a checkout of upstream on PYTHONPATH."""

import builtins
from importlib.util import find_spec

import pytest
from attrs import evolve

if find_spec("nanovllm") is None:
    pytest.skip("needs a checkout of nano-vllm on PYTHONPATH", allow_module_level=True)

from stepcheck_adapters.nano_vllm import NanoVLLM  # First, because it keeps nanovllm off the GPU.

# isort: split
from nanovllm.engine import model_runner
from nanovllm.engine.block_manager import BlockManager
from nanovllm.engine.model_runner import ModelRunner
from nanovllm.engine.scheduler import Scheduler
from nanovllm.utils.context import get_context

from stepcheck import AdapterError, Config, Scenario, check
from stepcheck.failures.known import covers
from stepcheck.run.runner import Observer, play
from stepcheck.scenarios import scenario_file
from stepcheck_spec.events import Ran, Stepped
from stepcheck_spec.scenario import ScriptedRequest
from tests.project import Project

TIGHT = Config(4, 3, 2, num_blocks=10, max_model_len=20, chunked_prefill=True, prefix_cache=True)
CROWD = Scenario(
    TIGHT, [ScriptedRequest(id, range(5, 10), 12, arrives=2 * at) for at, id in enumerate("abc")]
)
"""Three requests with one prompt."""


class Events(Observer):
    def __init__(self):
        self.rows, self.outputs, self.free_blocks = [], [], set()

    def saw(self, event, checker):
        if isinstance(event, Ran):
            self.rows += event.batch.rows
        elif isinstance(event, Stepped):
            self.outputs += event.step.outputs
            self.free_blocks.add(event.step.free_blocks)

    def spans(self, request_id):
        return [(row.start, len(row.tokens)) for row in self.rows if row.request_id == request_id]


def conforming(scenario):
    events = Events()
    assert play(NanoVLLM, scenario, events).violation is None
    return events


@pytest.fixture
def after(monkeypatch):
    """Change what a method of the real engine has done, or what it returns."""

    def plant(owner, name, change):
        real = getattr(owner, name)

        def changed(self, *arguments):
            result = real(self, *arguments)
            return change(self, result) or result

        monkeypatch.setattr(owner, name, changed)

    return plant


def test_the_defect_s_scenario_shows_it():
    [known] = NanoVLLM.profile.known
    scenario = scenario_file.load(known.scenario)
    assert NanoVLLM.fit(scenario.config) == scenario.config
    assert check(NanoVLLM, scenario).known == known


def test_prompts_are_split_and_shared():
    assert NanoVLLM.fit(TIGHT) == TIGHT
    events = conforming(CROWD)
    assert events.spans("a")[:2] == [(0, 4), (4, 1)]
    assert events.spans("b")[0] == (4, 1)


def test_preempted_requests_are_recomputed():
    requests = [ScriptedRequest(id, [ord(id)], 16) for id in "ab"]
    events = conforming(Scenario(TIGHT, requests))
    assert {(0,), (10,)} <= events.free_blocks
    assert sum(length for _, length in events.spans("b")) > 16


def test_each_request_stops_at_its_own_token():
    [request, *_] = CROWD.requests
    outputs = conforming(Scenario(TIGHT, [request])).outputs
    tokens = [output.tokens[0] for output in outputs if output.request_id == "a"]
    stops = dict(zip("ab", dict.fromkeys(tokens), strict=False))
    requests = [evolve(request, id=id, stop_token=token) for id, token in stops.items()]
    outputs = conforming(Scenario(TIGHT, requests)).outputs
    assert {out.request_id: out.tokens[-1] for out in outputs if out.finish == "stop"} == stops


def test_the_stand_ins_reach_no_other_code():
    before = builtins.__import__
    conforming(CROWD)
    assert builtins.__import__ is before


def test_a_prefill_over_the_budget_is_not_excused(after):
    after(Scheduler, "__init__", lambda self, _: vars(self).update(max_num_batched_tokens=5))
    scenario = evolve(CROWD, config=evolve(TIGHT, max_batch_requests=9))
    violation = play(NanoVLLM, scenario).violation
    assert violation.rule == "token-budget"
    assert not covers(*NanoVLLM.profile.known, scenario, violation)


def test_a_leak_is_caught(monkeypatch):
    monkeypatch.setattr(BlockManager, "_deallocate_block", lambda self, block: None)
    assert play(NanoVLLM, Scenario(TIGHT, CROWD.requests[:1])).violation.rule == "reclaim"


def test_a_wrong_slot_mapping_is_caught(after):
    after(ModelRunner, "prepare_decode", lambda *_: get_context().slot_mapping.fill(19))
    assert play(NanoVLLM, CROWD).violation.rule == "kv-integrity"


def test_a_wrong_position_is_caught(after):
    after(ModelRunner, "prepare_decode", lambda _, inputs: (inputs[0], inputs[1] + 1))
    assert play(NanoVLLM, CROWD).violation.rule == "batch-shape"


def test_a_longest_row_that_is_too_short_is_caught(after):
    after(ModelRunner, "prepare_prefill", lambda *_: setattr(get_context(), "max_seqlen_k", 1))
    assert "max_seqlen_k is 1" in play(NanoVLLM, CROWD).violation.message


def test_nothing_is_kept_for_a_request_that_has_ended():
    outcome = play(NanoVLLM, evolve(CROWD, soak=True))
    assert outcome.violation is None and "no-growth" in outcome.exercised


def test_an_exception_in_the_scheduler_is_its_crash(after):
    after(Scheduler, "schedule", lambda self, _: self.no_such_attribute)
    assert play(NanoVLLM, CROWD).violation.rule == "no-crash"


def test_a_runner_may_reorder_its_sequences(monkeypatch):
    real = ModelRunner.run
    monkeypatch.setattr(
        ModelRunner, "run", lambda self, seqs, phase: real(self, seqs[::-1], phase)[::-1]
    )
    conforming(CROWD)


def test_a_pool_with_another_list_shows_no_free_blocks(after):
    after(BlockManager, "__init__", lambda self, _: vars(self).update(evictable=[]))
    assert conforming(CROWD).free_blocks == {None}


def keep_one_row_in_the_bounds(runner, inputs):
    get_context().cu_seqlens_q = model_runner.torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda *_: model_runner.torch.topk(), "calls torch.topk"),
        (lambda runner, _: runner.model.draft, "draft"),
        (keep_one_row_in_the_bounds, "cu_seqlens_q covers 1 of"),
    ],
)
def test_a_fork_that_is_not_understood_gets_no_verdict(after, change, message):
    after(ModelRunner, "prepare_decode", change)
    with pytest.raises(AdapterError, match=message):
        play(NanoVLLM, CROWD)


def test_a_subclass_starts_from_a_passing_run(tmp_path):
    project = Project(tmp_path)
    project.write(
        "mine.py",
        """
        from stepcheck_adapters.nano_vllm import NanoVLLM

        class Mine(NanoVLLM):
            pass
        """,
    )
    status, output = project.suite("--stepcheck-scenarios=200")
    assert status == 0, output
    assert project.with_verdict("known") == {"token-budget"}
