"""`pytest conformance`, as a user runs it."""

import json

import pytest

from stepcheck_spec import SPEC_VERSION

BRIEF = "--stepcheck-scenarios=100"
LEAKS_ON_ABORT = """
def abort(self, request_id):
    self.sequences.pop(request_id, None)
"""


def test_a_leak_is_one_failure_that_explains_itself_and_replays(project):
    project.engine(LEAKS_ON_ABORT)
    status, output = project.suite("--stepcheck-report=out")
    assert status == 1
    report = project.report("out")
    assert (report["format"], report["spec"], report["engine"]) == (1, SPEC_VERSION, "mine.py:Mine")
    assert report["scenarios"] >= 3000
    assert report["rules"]["token-budget"]["verdict"] == "pass"
    assert report["rules"]["dp-lockstep"]["verdict"] == "not-applicable"
    assert report["rules"]["reclaim"]["verdict"] == "fail"
    assert report["config_ranges"]["ranks"] == [1, 1]
    scenario = f"out/{report['rules']['reclaim']['scenario']}"
    assert len(json.loads((project.root / scenario).read_text())["requests"]) == 1
    assert "a was aborted" in output
    assert f"stepcheck replay {scenario} --engine mine.py:Mine" in output

    status, output = project.run("stepcheck", "replay", scenario, "--engine", "mine.py:Mine")
    assert (status, output.split()[0]) == (1, "reclaim")
    healthy = "minimal_engine:MinimalEngine"
    assert project.run("stepcheck", "replay", scenario, "--engine", healthy)[0] == 0


def test_xdist_workers_share_one_search(project):
    project.engine("""
    def submit(self, request):
        if request.id != "z":
            with open("played", "a") as log:
                log.write(f"{os.getppid()}\\n")
        super().submit(request)

    @classmethod
    def fit(cls, config):
        return evolve(config, max_model_len=min(config.max_model_len, 6))
    """)
    assert project.suite("--stepcheck-scenarios=1000", "--stepcheck-report=alone")[0] == 0
    alone = (project.root / "played").read_text().split()
    (project.root / "played").unlink()
    status, output = project.suite("--stepcheck-scenarios=1000", "-n2")
    assert status == 0
    assert "token-budget " in output
    assert len(set((project.root / "played").read_text().split())) == 2
    assert len(set(alone)) == 1
    assert project.report() == project.report("alone")


def test_strict_fails_a_rule_that_could_not_have_failed(project):
    project.engine("""
    @classmethod
    def fit(cls, config):
        return evolve(config, max_batch_tokens=10**7)
    """)
    assert project.suite(BRIEF)[0] == 0
    assert "token-budget" in project.with_verdict("not-exercised")
    status, output = project.suite(BRIEF, "--stepcheck-strict")
    assert status == 1
    assert "token-budget was not exercised" in output


def test_a_request_that_a_fresh_engine_cannot_serve_is_no_leak(project):
    project.engine("""
    def submit(self, request):
        assert len(request.prompt) + 1 < self.largest_request(self.config)
        super().submit(request)
    """)
    assert project.suite(BRIEF)[0] == 1
    assert project.with_verdict("fail") == {"no-crash"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("profile = Profile(features={'abrot'})", "did you mean 'abort'?"),
        ("profile = Profile(promises={'fcsf'})", "did you mean 'fcfs'?"),
        ("profile = Profile(waivers={'reclaim': ''})", "needs a reason"),
        ("import not_installed", "No module named 'not_installed'"),
        ("fit = classmethod(lambda cls, config: 1 / 0)", "fit() raised ZeroDivisionError"),
        (
            "fit = classmethod(lambda cls, c: evolve(c, num_blocks=c.num_blocks + 1))",
            "not idempotent",
        ),
        ("def __init__(self): pass", "__init__() raised TypeError"),
        ("def step(self): pass", "must return a Step"),
        ("abort = Engine.abort", "does not define abort()"),
        ("def step(self): return Step(outputs=['a'])", "cannot read a record"),
    ],
)
def test_a_broken_adapter_is_one_set_up_error(project, body, message):
    project.engine(body)
    project.write(".stepcheck/report.json", "{}")
    status, output = project.suite()
    assert status == pytest.ExitCode.USAGE_ERROR
    assert message in output
    assert " skipped, 1 error" in output
    assert not (project.root / ".stepcheck/report.json").exists()


def test_a_broken_adapter_is_one_error_under_xdist_too(project):
    project.engine("def step(self): pass")
    status, output = project.suite("-n2")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert " skipped, 1 error" in output


def test_an_engine_must_be_named(project):
    status, output = project.run("pytest", "conformance")
    assert status == pytest.ExitCode.USAGE_ERROR
    assert "--engine=NAME" in output


def test_the_ini_setting_and_the_project_table_name_an_engine(project):
    project.write(
        "pyproject.toml",
        """
        [tool.pytest.ini_options]
        stepcheck_engine = "ours"
        [tool.stepcheck.engines]
        ours = "minimal_engine.py:MinimalEngine"
        """,
    )
    assert project.run("pytest", "conformance", BRIEF)[0] == 0
    assert project.report()["engine"] == "ours"
    few = "--stepcheck-scenarios=20"
    assert project.run("pytest", "conformance", "--engine", "reference", few)[0] == 0
    assert project.report()["engine"] == "reference"


def test_an_entry_point_names_an_engine(project):
    project.write("site/plug-1.dist-info/METADATA", "Name: plug\nVersion: 1\n")
    project.write(
        "site/plug-1.dist-info/entry_points.txt",
        "[stepcheck.engines]\nplugged = minimal_engine:MinimalEngine\n",
    )
    command = ("pytest", "conformance", "--engine=plugged", BRIEF)
    assert project.run(*command, PYTHONPATH="site")[0] == 0
    assert project.report()["engine"] == "plugged"


def test_another_project_keeps_its_own_engine_flag_and_imports_nothing(project):
    option = "parser.addoption('--engine', choices=['postgres'])"
    project.write("conftest.py", f"def pytest_addoption(parser): {option}")
    project.write(
        "test_theirs.py",
        """
        import sys
        def test(pytestconfig):
            assert pytestconfig.option.engine == "postgres"
            ours = {name for name in sys.modules if name.startswith("stepcheck")}
            assert ours == {"stepcheck", "stepcheck.plugin"}
        """,
    )
    assert project.run("pytest", "test_theirs.py", "--engine=postgres")[0] == 0
