"""A run that has checked next to nothing is not green, and says what went unchecked."""

import json
import shutil
import sys

import pytest

from tests.conformance.failures.engines import LEAKS_ON_ABORT, ONE_REQUEST
from tests.project import CHECKOUT, Project

BRIEF = "--stepcheck-scenarios=60", "--stepcheck-no-corpus"
FOLDER = "conformance/baseline/mine.py-Mine"
RAISES = "def step(self): raise ValueError('boom')"
USAGE_ERROR = pytest.ExitCode.USAGE_ERROR


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "profile = Profile(known=[Known('no-crash', 'booms', 'one.json', matching='boom')])"
            f"\n{RAISES}",
            "ended early by an excused failure (booms)",
        ),
        (f"profile = Profile(waivers={{'no-crash': 'no'}})\n{RAISES}", "the waiver of no-crash"),
        ("largest_request = classmethod(lambda cls, config: 0)", "largest_request is at most 0"),
    ],
)
def test_an_engine_that_does_nothing_does_not_pass(project, body, message):
    project.write("one.json", ONE_REQUEST)
    project.engine(body)
    status, output = project.suite(*BRIEF)
    assert (status, project.report()["failed"]) == (1, ["evidence"]), output
    assert message in output


def test_a_timed_run_must_play_more_than_a_handful_but_a_count_may_be_small(project):
    project.engine("pass")
    status, output = project.suite("--stepcheck-time=0.001")
    assert (status, "Give it more time" in output) == (1, True)
    assert project.suite("--stepcheck-scenarios=3", "--stepcheck-no-corpus")[0] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("chunked_prefill=False", "chunked_prefill from true to false"),
        ("max_batch_requests=min(config.max_batch_requests, 8)", "max_batch_requests from"),
        ("block_size=max(config.block_size, 2)", "block_size from 1 to 2"),
    ],
)
def test_a_fit_that_narrows_what_the_baseline_records_fails(project, change, message):
    project.engine("pass")
    assert project.suite(*BRIEF, "--stepcheck-accept=none")[0] == 0
    project.engine(f"fit = classmethod(lambda cls, config: evolve(config, {change}))")
    status, output = project.suite(*BRIEF)
    assert (status, message in output) == (1, True), output
    assert "baseline" in project.report()["failed"]


def test_the_working_tree_is_checked_and_not_an_installed_copy(project):
    """stepcheck itself lies beside that copy, so pytest puts their folder first."""
    site, tree = project.root / "site", project.root / "tree"
    shutil.copytree(CHECKOUT / "conformance/stepcheck", site / "stepcheck")
    project.engine("from toy import abort")
    project.write(
        "site/toy.py", "from minimal_engine import MinimalEngine\nabort = MinimalEngine.abort"
    )
    project.write("tree/toy.py", f"__version__ = '2.dev0'{LEAKS_ON_ABORT}")
    project.write("mine.py", "import toy\n" + (project.root / "mine.py").read_text())
    command = "pytest", "--pyargs", "stepcheck", "--engine=mine.py:Mine", *BRIEF
    status, output = project.run(*command, PYTHONPATH=f"{tree}:{site}")
    assert (status, "reclaim" in project.with_verdict("fail")) == (1, True), output
    for text in (output, *(path.read_text() for path in project.root.glob(".stepcheck/report.*"))):
        assert f"toy 2.dev0 at {tree / 'toy.py'}" in text


@pytest.mark.parametrize(
    "flags", [["-k", "token_budget"], ["--deselect=conformance/test_engine.py::test_no_crash"]]
)
def test_a_failure_fails_the_run_even_if_its_test_was_not_selected(project, flags):
    project.engine("def abort(self, request_id): raise ValueError")
    status, output = project.suite(*BRIEF, *flags)
    assert (status, "no-crash broken" in output, " failed" in output) == (1, True, False), output


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_naming_an_engine_without_running_the_suite_is_an_error(project, flags):
    project.engine("pass")
    assert project.suite(*BRIEF)[0] == 0
    project.write("pytest.ini", "[pytest]\ntestpaths = unit")
    project.write("unit/test_unit.py", "def test(): assert 1")
    status, output = project.run("pytest", "--engine=mine.py:Mine", *flags)
    assert (status, "NOT CHECKED" in output) == (USAGE_ERROR, True)
    assert not (project.root / ".stepcheck/summary.md").exists()
    assert project.run("pytest")[0] == 0


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import pytest; pytest.importorskip('no_such_engine')", "no_such_engine"),
        ("fit = classmethod(lambda cls, c: __import__('pytest').skip('no GPU'))", "no GPU"),
        ("fit = classmethod(lambda cls, config: os._exit(0))", "fit() ended the process"),
        ("os._exit(0)", "raised SystemExit"),
        (
            "profile = Profile(timeout=1)\nfit = classmethod(lambda cls, c: sum(range(10**15)))",
            "fit() did not return",
        ),
        ("profle = Profile(features={'abort'})", "it must be called 'profile'"),
    ],
)
def test_an_adapter_cannot_slip_out_of_the_run(project, body, message):
    project.engine("pass")
    assert project.suite("--stepcheck-scenarios=1", "--stepcheck-no-corpus")[0] == 0
    project.engine(body)
    status, output = project.suite(*BRIEF)
    assert (status, message in output) == (USAGE_ERROR, True), output
    assert not (project.root / ".stepcheck/summary.md").exists()


def test_a_core_rule_that_a_full_run_never_exercised_fails_unless_it_is_recorded(project):
    project.engine("""
    def schedule(self):
        rows, excluded = super().schedule()
        return [evolve(row, blocks=None) for row in rows], {}
    """)
    assert project.suite(*BRIEF)[0] == 0
    status, output = project.suite()
    assert (status, project.report()["failed"]) == (1, ["kv-integrity"])
    assert project.with_verdict("not-exercised") == {"kv-integrity", "exclusion-reason"}
    assert "each row's `blocks`" in output
    assert project.suite(*BRIEF, "--stepcheck-accept=no addresses")[0] == 0
    assert project.suite()[0] == 0


def test_a_baseline_is_found_under_any_spelling_and_from_the_parent_folder(tmp_path):
    project = Project(tmp_path / "package")
    project.write("pyproject.toml", '[tool.stepcheck.engines]\nmine = "mine.py:Mine"')
    project.engine("pass")
    assert project.suite(*BRIEF, "--stepcheck-accept=none", engine="mine")[0] == 0
    project.engine("profile = Profile()")
    for spelling in ("mine.py:Mine", "./mine.py:Mine", "mine:Mine", f"{project.root}/mine.py:Mine"):
        assert project.suite(*BRIEF, engine=spelling)[0] == 1
        assert "baseline" in project.report()["failed"]
    parent = Project(tmp_path, empty=True)
    parent.run("pytest", "package/conformance", "--engine=package/mine.py:Mine", *BRIEF)
    assert "baseline" in parent.report()["failed"]


def test_a_projects_rules_hold_from_the_parent_folder(tmp_path):
    project, parent = Project(tmp_path / "package"), Project(tmp_path, empty=True)
    project.write("pyproject.toml", 'tool.stepcheck.rules = ["rules.py:Never"]')
    rule = "class Never(Rule):\n    id = 'never'\n    def on_step(self, step): self.fail('no')"
    project.write("rules.py", f"from stepcheck import Rule\n{rule}")
    status, _ = parent.run("pytest", "package/conformance", "--engine=reference", *BRIEF)
    assert (status, parent.report()["failed"]) == (1, ["never"])


def test_a_baseline_that_has_lost_a_part_is_an_error(project):
    project.engine("pass")
    assert project.suite(*BRIEF, "--stepcheck-accept=none")[0] == 0
    for name, content in (("baseline.json", None), ("passing.jsonl", None), ("passing.jsonl", "")):
        path = project.root / FOLDER / name
        whole = path.read_text()
        path.unlink() if content is None else path.write_text(content)
        status, output = project.suite(*BRIEF)
        assert (status, name in output) == (USAGE_ERROR, True), output
        path.write_text(whole)


@pytest.mark.parametrize("flags", [[], [f"--stepcheck-python={sys.executable}"]])
def test_an_exception_in_a_background_thread_is_a_crash(project, flags):
    project.engine("""
    def abort(self, request_id):
        import threading
        threading.Thread(target=lambda: time.sleep(0.01) or 1 / 0).start()
        super().abort(request_id)
    """)
    status, output = project.suite(*BRIEF, *flags)
    assert (status, "BackgroundThreadError: ZeroDivisionError" in output) == (1, True), output


def test_an_accepted_hang_takes_no_scenario_off_the_run(project):
    project.engine("pass")
    project.suite(*BRIEF)
    whole = project.report()["scenarios"]
    hang = json.loads(ONE_REQUEST)
    hang["config"]["block_size"] = 3
    project.write("hang.json", json.dumps(hang))
    project.engine("""
    known = Known("no-crash", "hangs", "hang.json", matching="did not return")
    profile = evolve(MinimalEngine.profile, timeout=2, known=[known])

    def __init__(self, config, executor):
        super().__init__(config, executor)
        while config.block_size == 3:
            time.sleep(1)
    """)
    assert project.suite(*BRIEF)[0] == 0
    assert project.report()["rules"]["no-crash"]["broken"] > 1
    assert project.report()["scenarios"] >= whole - 2  # A scenario that fails has no follow-up.
