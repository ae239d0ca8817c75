"""A known defect excuses its own failures, and nobody else's."""

import json
import shlex
import subprocess
import sys

import pytest

from tests.conformance.failures.engines import (
    ABORTS,
    AN_ABORT,
    LEAKS_ON_A_STOP_TOKEN,
    LEAKS_ON_ABORT,
    scenario,
)

BRIEF = "--stepcheck-scenarios=200", "--stepcheck-no-corpus"
SERVED = "exec:" + shlex.join([sys.executable, "-m", "stepcheck", "serve", "--engine=mine.py:Mine"])
CURED = """
class Frees(Mine):
    abort = MinimalEngine.abort

Mine.profile = evolve(Mine.profile, known=[Known("reclaim", "abort leaks", "leak.json", cure={})])
"""


def with_a_cure(project, body, cure="Frees"):
    project.write("leak.json", AN_ABORT)
    project.engine(body, after=CURED.format(cure))


def with_a_symptom(project, body, narrowing=ABORTS):
    project.write("leak.json", AN_ABORT)
    known = f"Known('reclaim', 'abort leaks', 'leak.json', {narrowing})"
    project.engine(f"profile = evolve(MinimalEngine.profile, known=[{known}])\n{body}")


@pytest.mark.parametrize("engine", ["mine.py:Mine", SERVED], ids=["here", "served"])
def test_a_cure_excuses_every_symptom_of_its_bug_and_no_other_bug(project, engine):
    with_a_cure(project, LEAKS_ON_ABORT)
    status, output = project.suite(*BRIEF, engine=engine)
    assert status == 0, output
    [cause] = project.report()["known"]
    assert (cause["reason"], cause["excused_by"]) == ("abort leaks", "cure")
    assert {"reclaim", "progress"} <= {each["rule"] for each in cause["symptoms"]}
    assert {"reclaim", "progress"} <= project.with_verdict("known")
    assert (project.root / ".stepcheck/report.html").read_text().count("In words, with") == 1

    with_a_cure(project, LEAKS_ON_ABORT + LEAKS_ON_A_STOP_TOKEN)
    assert project.suite(*BRIEF, engine=engine)[0] == 1
    found = json.loads((project.root / ".stepcheck/reclaim.json").read_text())
    assert [("stop_token" in each, "aborts" in each) for each in found["requests"]] == [
        (True, False)
    ]


def test_the_verdict_comes_from_the_engine_and_not_from_its_cure(project):
    with_a_cure(project, "pass")
    status, output = project.suite(*BRIEF)
    assert (status, "remove this entry" in output) == (1, True)


@pytest.mark.parametrize(
    ("cure", "message"),
    [
        ("type('Idle', (Mine,), {})", "the cure Idle does not mend"),
        ("MinimalEngine", "would excuse every other bug too"),
        ("'Frees'", "which is no class"),
        ("None", "Give it a `cure`, or narrow it"),
    ],
)
def test_an_entry_that_could_not_tell_causes_apart_is_a_set_up_error(project, cure, message):
    with_a_cure(project, LEAKS_ON_ABORT, cure)
    status, output = project.suite(*BRIEF)
    assert (status, message in output) == (pytest.ExitCode.USAGE_ERROR, True), output


def test_without_a_cure_the_report_says_symptom_and_when_must_hold(project):
    with_a_symptom(project, LEAKS_ON_ABORT)
    _, output = project.suite(*BRIEF)
    assert "reclaim" in project.with_verdict("known")
    assert "excused by symptom" in output
    with_a_symptom(project, LEAKS_ON_ABORT, "lambda scenario: scenario.config.block_size == 1")
    project.suite(*BRIEF)
    assert "reclaim" in project.with_verdict("fail")


@pytest.mark.parametrize(("releases", "verdict"), [("toy<2", "known"), ("toy<1", "fail")])
def test_an_entry_excuses_only_the_releases_that_it_names(project, releases, verdict):
    project.write("toy.py", "__version__ = '1.5'")
    project.write("leak.json", AN_ABORT)
    after = CURED.format(f"Frees, releases={releases!r}")
    tried = "import toy\nMine.profile = evolve(Mine.profile, tried_on={'toy': ['1.0']})"
    project.engine(LEAKS_ON_ABORT, after=after + tried)
    _, output = project.suite(*BRIEF)
    assert "reclaim" in project.with_verdict(verdict)
    assert f"toy 1.5 at {project.root / 'toy.py'}, WHICH THE ADAPTER WAS NEVER TRIED ON" in output


BEHIND_THE_LEAK = """
def step(self):
    step = super().step()
    self.idle = 0 if self.sequences else getattr(self, "idle", 0) + 1
    self.has_leaked = getattr(self, "has_leaked", False) or (
        self.idle > 36 and len(self.free) < self.config.num_blocks
    )
    if self.has_leaked and step.outputs:
        return evolve(step, outputs=[evolve(each, tokens=[5000]) for each in step.outputs])
    return step
"""


def test_a_known_failure_does_not_shield_what_comes_after_it(project):
    project.engine(LEAKS_ON_ABORT)
    assert project.suite(*BRIEF, "--stepcheck-accept=abort leaks")[0] == 0
    late = (
        {"prompt": 1, "max_tokens": 2, "aborts": 1},
        {"prompt": 1, "max_tokens": 1, "arrives": 50},
    )
    project.write("conformance/scenarios/late.json", scenario(*late))
    project.engine(LEAKS_ON_ABORT + BEHIND_THE_LEAK)
    status, output = project.suite("--stepcheck-scenarios=20")
    assert (status, project.with_verdict("fail")) == (1, {"output"}), output
    command = output.partition("Run it again:  ")[2].splitlines()[0]
    status, told = project.run(*shlex.split(command))
    assert (status, told.split()[0], "output broken" in told) == (1, "reclaim", True)


def test_a_scenario_of_the_users_own_is_excused_only_once_it_is_accepted_by_name(project):
    with_a_cure(project, LEAKS_ON_ABORT)
    project.write(
        "conformance/scenarios/mine.json", scenario({"prompt": 2, "max_tokens": 4, "aborts": 2})
    )
    few = "--stepcheck-scenarios=20"
    status, output = project.suite(few)
    assert (status, "mine.json is a test of your own" in output) == (1, True), output
    assert project.suite(few, "--stepcheck-accept=as designed")[0] == 0
    stored = json.loads(
        (project.root / "conformance/baseline/mine.py-Mine/baseline.json").read_text()
    )
    assert (stored["by_name"], stored["known"]) == (["scenarios/mine.json"], [])
    assert project.suite(few)[0] == 0


def test_a_profiles_entry_does_not_excuse_what_the_baseline_records_as_passing(project):
    leaks = LEAKS_ON_ABORT.replace(
        "self.sequences.pop", "{} and super().abort(request_id)\n    self.sequences.pop"
    )
    with_a_symptom(project, leaks.format("self.config.block_size > 1"))
    assert project.suite(*BRIEF, "--stepcheck-accept=abort leaks")[0] == 0
    with_a_symptom(project, LEAKS_ON_ABORT)
    status, output = project.suite(*BRIEF)
    assert (status, "records this scenario as conforming" in output) == (1, True)


def git(project, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    subprocess.run(
        ["git", *identity, *arguments], cwd=project.root, check=True, capture_output=True
    )


ANY_LEAK = """
from minimal_engine import MinimalEngine
from attrs import evolve
from stepcheck import Known
from toy import leaks

class Mine(MinimalEngine):
    profile = evolve(MinimalEngine.profile, known=[
        Known(rule, "leaks", f"{rule}.json", lambda scenario: True)
        for rule in ("reclaim", "progress")
    ])

    def abort(self, request_id):
        if not leaks(self.config):
            super().abort(request_id)
        self.sequences.pop(request_id, None)
"""


@pytest.fixture
def repository(project):
    """Its entries excuse any leak, and its engine is a package that only PYTHONPATH finds."""
    project.write("reclaim.json", AN_ABORT)
    late = {"prompt": 7, "max_tokens": 1, "arrives": 2}
    project.write("progress.json", scenario({"prompt": 2, "max_tokens": 2, "aborts": 1}, late))
    git(project, "init")
    git(project, "add", "minimal_engine.py")
    git(project, "commit", "-m", "No adapter yet")
    project.write("mine.py", ANY_LEAK)
    project.write("src/toy.py", "def leaks(config): return config.block_size == 1")
    git(project, "add", ".")
    git(project, "commit", "-m", "An engine")
    return project


def test_what_conforms_on_the_base_revision_must_conform_here(repository):
    def gate(*flags):
        command = "pytest", "conformance", "--engine=mine.py:Mine", *BRIEF, *flags
        return repository.run(*command, PYTHONPATH=str(repository.root / "src"))

    status, output = gate("--stepcheck-base=HEAD")
    assert status == 0, output
    assert "Compared with the base revision HEAD" in output
    repository.write("src/toy.py", "def leaks(config): return config.block_size <= 2")
    assert gate()[0] == 0
    status, output = gate("--stepcheck-base=HEAD", "-n2")
    assert (status, "conforms on the base revision" in output) == (1, True), output
    assert "The adapter is new since HEAD^" in gate("--stepcheck-base=HEAD^")[1]
    status, output = gate("--stepcheck-base=no-such-ref")
    assert (status, "neither an interpreter nor a commit" in output) == (4, True)

    old = repository.write("old/toy.py", "def leaks(config): return config.block_size == 1").parent
    python = repository.write("python", f'#!/bin/sh\nPYTHONPATH={old} exec {sys.executable} "$@"')
    python.chmod(0o755)
    status, output = gate(f"--stepcheck-base={python}")
    assert (status, "conforms on the base revision" in output) == (1, True), output
