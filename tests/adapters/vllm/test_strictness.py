"""The stand-ins refuse what vLLM's own parts would, and its ranks have to agree."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
from attrs import evolve
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import coordinator, core
from vllm.v1.worker.gpu import dp_utils

from stepcheck import Config, Scenario, ScriptedRequest
from stepcheck.run.runner import play
from stepcheck_adapters.vllm import VLLM
from stepcheck_spec.events import Ran
from tests.adapters.vllm.support import TIGHT, conforming, crowd, with_scheduler
from tests.project import CHECKOUT

pinned = pytest.mark.skipif(version("vllm") != "0.35.0", reason="it needs the parts of 0.35.0")


def forgets_the_finished(plan):
    plan.finished_req_ids = set()


def forgets_the_preempted(plan):
    plan.preempted_req_ids = set()


def miscounts(plan):
    plan.total_num_scheduled_tokens += 1


def skips_a_position(plan):
    counts = plan.scheduled_cached_reqs.num_computed_tokens
    counts[:] = [count + 1 for count in counts]


def drafts_for_nobody(plan):
    plan.scheduled_spec_decode_tokens["nobody"] = [2]


@pinned
@pytest.mark.parametrize(
    ("tamper", "seats", "complaint"),
    [
        (forgets_the_preempted, 2, "no slot is free"),
        (forgets_the_finished, 8, "no plan has told the worker to drop"),
        (miscounts, 3, "total"),
        (skips_a_position, 3, "has come to"),
        (drafts_for_nobody, 3, "no row"),
    ],
)
def test_the_worker_refuses_a_wrong_plan(tamper, seats, complaint):
    class Tampering(Scheduler):
        def schedule(self, *arguments):
            tamper(plan := super().schedule(*arguments))
            return plan

    violation = play(
        with_scheduler(Tampering), crowd(max_batch_requests=seats, priority=True)
    ).violation
    assert complaint in violation.message


@pinned
def test_fit_changes_only_what_start_up_refuses():
    unchunked = Config(8, 2, 2, 4, 8, options={"long_prefill_token_threshold": 2})
    assert VLLM.fit(unchunked) == unchunked
    assert VLLM.fit(evolve(unchunked, max_batch_tokens=99, max_model_len=9)).max_model_len == 8


def test_arrivals_of_one_step_can_tie():
    times = []

    class Clock(Scheduler):
        def add_request(self, request):
            times.append(request.arrival_time)
            super().add_request(request)

    twins = [ScriptedRequest(id, [5], 1) for id in "ab"]
    play(with_scheduler(Clock), Scenario(evolve(TIGHT, options={"arrival_ties": True}), twins))
    assert times[0] == times[1] < times[2]


def test_a_retry_gets_an_id_of_its_own_in_the_core():
    first = ScriptedRequest("a", [5, 6], 9, aborts=2)
    retry = ScriptedRequest("b", [7], 3, arrives=2, retry=True)
    config = evolve(TIGHT, overlap=1, options={"abort_during_forward": True})
    assert len(conforming(Scenario(config, [first, retry])).rows("b")) == 3


def two_ranks(**options):
    late = ScriptedRequest("d", [5, 6, 7], 2, rank=1, arrives=3)
    again = ScriptedRequest("e", [5], 2, rank=1, arrives=90)
    scenario = crowd(ranks=2, options=options)
    return evolve(scenario, requests=[*scenario.requests, late, again])


@pytest.mark.parametrize("delay", [0, 1, 40])
def test_ranks_agree_on_their_padding_however_late_the_coordinator_is(delay):
    scenario = two_ranks(wave_message_delay=delay, max_cudagraph_capture_size=4)
    agreed = [ran.batch.agreed for ran in conforming(scenario).of(Ran)]
    assert {"NONE", "FULL", "PIECEWISE"} == {each["graph_mode"] for each in agreed}
    assert "dp-step-type" in play(VLLM, scenario).exercised


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_keeps_its_own_padding_is_caught(monkeypatch, rank):
    real = dp_utils.sync_cudagraph_and_dp_padding

    def stubborn(manager, wanted, *arguments, **keywords):
        agreed, state = real(manager, wanted, *arguments, **keywords)
        return wanted if arguments[4] == rank else agreed, state

    monkeypatch.setattr(dp_utils, "sync_cudagraph_and_dp_padding", stubborn)
    assert play(VLLM, two_ranks(max_cudagraph_capture_size=64)).violation.rule == "dp-step-type"


def test_a_coordinator_that_wakes_nobody_is_caught(monkeypatch):
    monkeypatch.setattr(coordinator.DPCoordinatorProc, "_send_start_wave", lambda *_: None)
    assert play(VLLM, two_ranks()).violation.rule == "dp-lockstep"


@pinned
def test_a_rank_that_obeys_a_stale_wave_is_caught(monkeypatch):
    real = core.DPEngineCoreProc._handle_client_request

    def gullible(self, kind, content):
        is_wave = kind == core.EngineCoreRequestType.START_DP_WAVE
        real(self, kind, (max(content[0], self.current_wave), content[1]) if is_wave else content)

    monkeypatch.setattr(core.DPEngineCoreProc, "_handle_client_request", gullible)
    together = [ScriptedRequest(id, [5], 1, rank=rank) for rank, id in enumerate("ab")]
    requests = [*together, ScriptedRequest("c", [5], 1, arrives=120)]
    scenario = Scenario(evolve(TIGHT, ranks=2, options={"wave_message_delay": 40}), requests)
    assert play(VLLM, scenario).violation.rule == "dp-lockstep"


@pinned
def test_the_stand_in_builds_the_batches_that_the_real_runner_does():
    """In a new process, since Triton's interpreter is chosen when it is imported."""
    command = [sys.executable, "-m", "tests.adapters.vllm.both_workers"]
    done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1])["rows"] > 100
