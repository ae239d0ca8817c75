"""The example in another language builds and conforms, and the manual's transcript is its own."""

import re
import shutil
import subprocess

import pytest

from stepcheck import Config, Scenario
from stepcheck.run.runner import play
from stepcheck_spec.rules.catalogue import CORE
from stepcheck_spec.scenario import ScriptedRequest
from tests.adapters.stdio.support import connected, tap
from tests.project import CHECKOUT


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    if not shutil.which("cargo"):
        pytest.skip("there is no cargo")
    target = tmp_path_factory.mktemp("target")
    build = ["cargo", "build", "--offline", "--locked", "--target-dir", target]
    subprocess.run(build, cwd=CHECKOUT / "examples/rust_scheduler", check=True)
    return target / "debug/rust-scheduler"


def test_it_passes_every_core_rule_of_one_rank(project, program):
    shutil.copy(program, project.root / "my scheduler")
    project.write("pyproject.toml", """tool.stepcheck.engines.mine = "exec:'./my scheduler'" """)
    status, output = project.suite("--stepcheck-scenarios=150", engine="mine")
    assert status == 0, output
    assert project.with_verdict("pass") == {rule.id for rule in CORE if rule.needs is None}


def test_it_reads_and_writes_any_id(program):
    scenario = Scenario(Config(4, 1, 2, 2, 4), [ScriptedRequest('"\\\n\té😀', [7], 2)])
    with connected(f"exec:{program}", CHECKOUT) as engine:
        assert play(engine, scenario).violation is None


def test_the_transcript_is_true(program, monkeypatch):
    traffic = tap(monkeypatch)
    with connected(f"exec:{program}", CHECKOUT) as engine:
        outcome = play(engine, Scenario(Config(4, 1, 2, 2, 4), [ScriptedRequest("a", [7, 8], 2)]))
    assert outcome.violation is None
    spoken = [
        f"{side} {line.decode()}" for pair in traffic for side, line in zip("><", pair, strict=True)
    ]
    assert (
        re.findall(r"(?m)^[<>] \{.*", (CHECKOUT / "docs/reference/protocol.md").read_text())
        == spoken
    )
