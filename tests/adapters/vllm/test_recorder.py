"""The recording scheduler, under vLLM's real engine core."""

import gzip
import json
import random
import stat
import subprocess
import sys
import threading
from importlib.metadata import version

import pytest
from attrs import evolve
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.structured_output import StructuredOutputManager

from stepcheck import Sampled, ScriptedRequest
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.recording import capped, vllm
from stepcheck.recording.vllm_transcript import Transcript
from stepcheck.run.client import Script
from stepcheck.run.runner import play, serve
from stepcheck.scenarios import loads, scenario_file
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_adapters import defects
from stepcheck_adapters.vllm import VLLM, front_end
from tests.adapters.vllm.support import conforming, crowd, with_scheduler
from tests.command import stepcheck
from tests.events import Events
from tests.project import CHECKOUT

NAME = "stepcheck.recording.vllm.Recorder"
Recorded = with_scheduler(NAME)
BUSY = {"overlap": 1, "draft_tokens": 2, "prefix_cache": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPCHECK_RECORD_DIR", str(tmp_path / "recordings"))
    return tmp_path / "recordings"


@pytest.fixture
def warnings(monkeypatch):
    said = []
    monkeypatch.setattr(vllm._log, "warning", lambda text, *args, **_: said.append(text % args))
    return said


def lines(folder):
    [file] = folder.iterdir()
    return [json.loads(line) for line in gzip.decompress(file.read_bytes()).splitlines()]


def checked(folder):
    [file] = folder.iterdir()
    result = stepcheck("check", file)
    file.unlink()
    return result


def serves_as_ever(scenario):
    events = Events()
    assert play(Recorded, scenario, events).violation is None
    assert events.seen == conforming(scenario).seen
    return events


@pytest.mark.parametrize("changes", [{}, {"overlap": 1}, {"draft_tokens": 2}, BUSY])
def test_it_changes_nothing_and_records_the_rows_that_the_worker_ran(folder, monkeypatch, changes):
    monkeypatch.setenv("STEPCHECK_RECORD_TOKENS", "1")
    events = serves_as_ever(crowd(**changes))
    ran = [
        (row.request_id, row.start, len(row.tokens), row.tokens[0])
        for event in events.seen
        for row in getattr(getattr(event, "batch", None), "rows", ())
    ]
    recorded = [
        (row["request_id"][-1], row["start"], len(row["tokens"]), row["tokens"][0])
        for line in lines(folder)
        for row in line.get("rows", ())
    ]
    assert sorted(recorded) == sorted(ran)
    assert "conforms: 4 requests" in checked(folder).output


def test_generated_runs_that_conform_give_recordings_that_do(folder, warnings):
    target, choices, verdicts = Target("vllm", VLLM), Choices("recorder"), 0
    for _ in range(40):
        scenario = generate(target, choices, Shape(off={"soak"}, load=choices.pick(loads.SMALL)))
        conforms = play(Recorded, scenario).violation is None
        for file in list(folder.iterdir()):
            result = stepcheck("check", file)
            file.unlink()
            verdicts += result.exit_code == 0
            if conforms and "nothing to check" not in result.output:
                assert result.exit_code == 0, result.output
    assert verdicts >= 30 and not warnings


def test_a_model_that_samples_at_random_raises_no_alarm(folder):
    """A reset drops the tokens in flight, and other ones are then sampled in their place."""
    dice = random.Random(0)
    options = {"reset_running_requests": True}
    scenario = evolve(crowd(overlap=1, prefix_cache=True, options=options), cache_resets=[4, 9])

    def answer(batch, ledger):
        return tuple(Sampled((dice.randrange(2, 1000),)) for _ in batch.rows)

    serve(Recorded, scenario.config, Script(scenario), answer=answer)
    result = checked(folder)
    assert result.exit_code == 0 and "4 requests" in result.output, result.output


@pytest.mark.skipif(version("vllm") != "0.35.0", reason="it uses a defect of 0.35.0")
def test_a_real_defect_shows_in_the_masked_recording(folder):
    play(Recorded, scenario_file.load(defects.FOLDER / "vllm-0.35.0-unwritten-prefix-hit.json"))
    result = checked(folder)
    assert result.exit_code == 1
    assert "read position 6 from block 8, which nothing has written" in result.output


def test_the_scheduler_s_own_crash_is_recorded_and_passed_on(folder):
    class Crashes(Scheduler):
        def schedule(self, *args):
            assert len(self.running) < 2, "a secret"
            return super().schedule(*args)

    engine = with_scheduler(type("Mine", (vllm.Recording, Crashes), {}))
    assert play(engine, crowd()).violation.rule == "no-crash"
    first = min(folder.iterdir(), key=lambda file: file.stat().st_mtime_ns)  # Then came a trial.
    result = stepcheck("check", first)
    assert result.exit_code == 1 and "schedule() raised AssertionError." in result.output


def test_by_default_no_token_id_or_salt_is_written_and_only_the_owner_reads(folder):
    request = ScriptedRequest("patient-x", [31001, 31002, 31001], 2, 31003, namespace="tenant")
    play(Recorded, evolve(crowd(prefix_cache=True), requests=[request]))
    submitted = lines(folder)[1]
    assert (submitted["prompt"], submitted["stop_tokens"]) == ([2, 3, 2], [4])
    text = json.dumps(lines(folder)).replace(submitted["namespace"], "")
    assert not any(secret in text for secret in ("3100", "patient", "tenant"))
    assert stat.S_IMODE(next(folder.iterdir()).stat().st_mode) == 0o600


def test_min_tokens_and_a_slow_grammar_raise_no_alarm(folder, monkeypatch):
    core_request = front_end.core_request

    def with_extras(request, *arguments):
        message = core_request(request, *arguments)
        message.sampling_params.min_tokens = 1
        if request.id == "b":
            message.sampling_params.structured_outputs = StructuredOutputsParams(regex="x")
        return message

    monkeypatch.setattr(front_end, "core_request", with_extras)
    monkeypatch.setattr(StructuredOutputManager, "grammar_init", lambda *_: None)
    stopping = ScriptedRequest("a", [5, 6], 9, stop_tokens=[2, 3, 4, 5])
    scenario = evolve(crowd(), requests=[stopping, ScriptedRequest("b", [7], 1)])
    assert play(Recorded, scenario).violation.code == "progress/stall"  # It is still compiling.
    assert checked(folder).exit_code == 0


def test_at_the_cap_it_stops_and_the_file_gives_no_pass(folder, monkeypatch, warnings):
    monkeypatch.setenv("STEPCHECK_RECORD_MB", "0.002")
    serves_as_ever(crowd(**BUSY))
    assert ["cap of 2,000 bytes" in each for each in warnings] == [True]
    assert 1500 < len(gzip.decompress(next(folder.iterdir()).read_bytes())) <= 2000
    result = checked(folder)
    assert result.exit_code == 2 and "no rule is broken up to line" in result.output


@pytest.mark.parametrize(
    "method", ["__init__", "added", "aborted", "planned", "answered", "reported", "reset", "end"]
)
def test_a_fault_in_the_recorder_does_not_stop_serving(monkeypatch, warnings, method):
    monkeypatch.setattr(Transcript, method, lambda *_: 1 / 0)
    scenario = crowd(**BUSY)
    requests = [evolve(scenario.requests[0], aborts=3), *scenario.requests[1:]]
    serves_as_ever(evolve(scenario, requests=requests, cache_resets=[2]))
    assert ["division by zero" in each for each in warnings] == [True]


@pytest.mark.parametrize("setting", ["STEPCHECK_RECORD_MB", "STEPCHECK_RECORD_DIR"])
def test_a_bad_setting_does_not_stop_serving(monkeypatch, tmp_path, warnings, setting):
    (tmp_path / "a file").touch()
    monkeypatch.setenv(setting, str(tmp_path / "a file"))
    serves_as_ever(crowd())
    assert len(warnings) == 1


def test_a_disk_that_hangs_does_not_hold_up_the_writer(monkeypatch, tmp_path):
    disk, create = threading.Event(), capped.create_privately
    monkeypatch.setattr(capped, "create_privately", lambda path: disk.wait() and create(path))
    monkeypatch.setattr(capped, "MAX_BACKLOG_BYTES", 10)
    monkeypatch.setattr(capped, "_SECONDS_TO_WAIT", 0)
    file = capped.CappedFile(tmp_path / "slow", 1000)
    file.write(b"eleven long")
    with pytest.raises(capped.Stop, match="fallen behind"):
        file.write(b"more")
    monkeypatch.undo()
    disk.set()
    file.close(wait=True)
    assert (tmp_path / "slow").read_bytes() == b"eleven long"


@pytest.mark.skipif(version("vllm") != "0.35.0", reason="connectors are driven on 0.35.0")
def test_a_server_with_a_connector_is_served_and_not_recorded(folder, warnings):
    from stepcheck_adapters.vllm import VLLMOffload

    engine = type("Offloading", (VLLMOffload,), {"scheduler_cls": NAME})
    scenario = crowd(prefix_cache=True, host_blocks=8)
    assert play(engine, evolve(scenario, config=engine.fit(scenario.config))).violation is None
    assert not folder.exists() and "cannot record a KV connector" in warnings[0]


def test_it_picks_the_class_that_vllm_would():
    for overlap in (0, 1):
        engine = Recorded(crowd(overlap=overlap).config, None)
        assert isinstance(engine._cores[0].scheduler, AsyncScheduler) == bool(overlap)
        engine.close()


def test_the_documented_class_leaves_the_server_s_vllm_as_it_is():
    assert f"--scheduler-cls {NAME}" in (CHECKOUT / "docs/how-to/recordings.md").read_text()
    program = f"import sys, {vllm.__name__}; sys.exit('stepcheck_adapters.vllm' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
