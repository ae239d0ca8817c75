"""Which settings decide a failure, and whether it survives at the sizes of a deployment."""

from pathlib import Path

import pytest

from stepcheck import Config, Scenario, ScriptedRequest
from stepcheck.scenarios import scenario_file
from stepcheck_adapters.reference import Reference
from tests.command import stepcheck

TOY = Scenario(
    Config(4, 2, 1, 32, 16, chunked_prefill=True, prefix_cache=True, priority=True),
    [ScriptedRequest("a", list(range(10, 19)), 2, aborts=1)],
)


class CrashesInMidPrompt(Reference):
    """At any size: a request is aborted while a part of its prompt is still to be computed."""

    def submit(self, request):
        self.is_chunked = len(request.prompt) > self.config.max_batch_tokens
        super().submit(request)

    def abort(self, request_id):
        assert not self.is_chunked
        super().abort(request_id)


class CrashesWithTinyBlocks(Reference):
    def abort(self, request_id):
        assert self.config.block_size > 1
        super().abort(request_id)


@pytest.fixture(autouse=True)
def toy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scenario_file.save(Path("toy.json"), TOY)


def replay(file, engine, *flags):
    result = stepcheck("replay", file, f"--engine={__name__}:{engine.__name__}", *flags)
    assert result.exit_code == 1, result.output
    return result.output


def test_a_lifted_failure_has_real_sizes_and_fails_alike():
    output = replay("toy.json", CrashesInMidPrompt, "--lift=real.json")
    assert "cures it when switched off: abort, chunked_prefill.\n" in output
    assert "It survives at realistic sizes" in output
    config = scenario_file.load(Path("real.json")).config
    assert config.block_size >= 16
    assert config.max_batch_tokens >= 2048
    assert "no-crash broken" in replay("real.json", CrashesInMidPrompt)


def test_a_failure_that_needs_toy_sizes_is_said_to(monkeypatch):
    monkeypatch.setattr("stepcheck.search.diagnosis.LIFTS", 5)
    output = replay("toy.json", CrashesWithTinyBlocks, "--lift=real.json")
    assert "did not survive 5 tries" in output
    assert not Path("real.json").exists()


def test_lifting_replaces_only_what_it_has_lifted_before():
    for _ in range(2):
        replay("toy.json", CrashesInMidPrompt, "--lift=real.json")
    own = Path("toy.json").read_text()
    Path("own.json").write_text(own)
    engine = f"--engine={__name__}:CrashesInMidPrompt"
    result = stepcheck("replay", "toy.json", engine, "--lift=own.json")
    assert (result.exit_code, Path("own.json").read_text()) == (2, own)
