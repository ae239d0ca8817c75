"""The generated workflows and action.yml: linted, and their scripts run as a runner would."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from stepcheck.cli.scaffold import scaffold
from stepcheck.search.settings import Settings
from tests.project import CHECKOUT, Project

ACTION = yaml.safe_load((CHECKOUT / "action.yml").read_text())
DEFAULTS = {name: each.get("default", "") for name, each in ACTION["inputs"].items()}
BRIEF = "--stepcheck-scenarios=20 --stepcheck-no-corpus"


def workflow_of(steps, **more):
    return yaml.safe_dump({"jobs": {"a": {"runs-on": "ubuntu-latest", "steps": steps}}, **more})


@pytest.mark.skipif(not shutil.which("actionlint"), reason="there is no actionlint")
def test_actionlint_has_no_complaint(tmp_path):
    project = Project(tmp_path, empty=True)
    scaffold(tmp_path, "mine", "minimal", None)
    scaffold(tmp_path, "1", "vllm", "git+https://example.org/stepcheck@c0ffee")
    project.write("stepcheck/action.yml", (CHECKOUT / "action.yml").read_text())
    [manual] = re.findall(
        r"```yaml\n(.*?)```", (CHECKOUT / "docs/how-to/gating.md").read_text(), re.S
    )
    local = re.sub(r"uses: \S+/stepcheck@\S+", "uses: ./stepcheck", manual)
    assert local != manual
    project.write(".github/workflows/manual.yml", local)
    # actionlint does not look inside an action, so give it the same steps as a workflow.
    call = {"workflow_call": {"inputs": {name: {"type": "string"} for name in DEFAULTS}}}
    project.write(".github/workflows/inside.yml", workflow_of(ACTION["runs"]["steps"], on=call))
    (tmp_path / ".git").mkdir()
    result = subprocess.run(["actionlint"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def run_step(root, script, **environment):
    inherited = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
    runner = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "GITHUB_OUTPUT": str(root / "outputs"),
        "GITHUB_STEP_SUMMARY": str(root / "page.md"),
    }
    command = ["bash", "-eo", "pipefail", "-c", script]
    return subprocess.run(command, cwd=root, env=inherited | runner | environment).returncode


def generated(root, name="mine", source=None):
    *_, file = scaffold(root, name, "minimal", source)
    return yaml.safe_load((root / file).read_text())


def scripts_of(job):
    return [step["run"] for step in job["steps"] if "run" in step]


def step_using(job, action):
    [step] = (step for step in job["steps"] if step.get("uses", "").startswith(f"{action}@"))
    return step


@pytest.mark.parametrize("source", [None, "git+https://example.org/stepcheck@c0ffee"])
def test_the_workflow_needs_nothing_that_a_fork_is_denied(tmp_path, source):
    workflow = generated(tmp_path, source=source)
    assert workflow["env"] == {"STEPCHECK_SOURCE": source or ""}
    assert workflow["permissions"] == {"contents": "read"}
    assert not re.search(r"\b(vars|secrets)\.", str(workflow))


def test_no_action_runs_on_node_20(tmp_path):
    first_on_node_24 = {"checkout": 5, "setup-python": 6, "upload-artifact": 6, "cache": 5}
    used = re.findall(r"actions/([\w-]+)[\w/]*@v(\d+)", f"{generated(tmp_path)} {ACTION}")
    assert {name for name, _ in used} == first_on_node_24.keys()
    assert [name for name, major in used if int(major) < first_on_node_24[name]] == []


def test_a_long_summary_is_cut_to_what_github_takes(tmp_path):
    *_, summarise = scripts_of(generated(tmp_path)["jobs"]["nightly"])
    page, long = tmp_path / "page.md", "## stepcheck: mine fails (output)\n" + "ééé\n" * 200_000
    assert (run_step(tmp_path, summarise), page.exists()) == (0, False)
    Project(tmp_path, empty=True).write("long.md", long)
    writes_it = "mkdir -p .stepcheck; cp long.md .stepcheck/summary.md"
    action = ACTION["runs"]["steps"][0]
    inputs = dict.fromkeys(action["env"], "python") | {"STEPCHECK_REPORT": ".stepcheck"}
    for script in (f"{writes_it}\n{summarise}", f"python() {{ {writes_it}; }}\n{action['run']}"):
        assert run_step(tmp_path, script, **inputs) == 0
        note, start = page.read_text().split("\n", 1)
        assert "all of it" in note
        assert long.startswith(start)
        assert 2**19 < page.stat().st_size <= 2**20
        page.unlink()


def test_a_night_starts_from_what_the_last_one_kept(tmp_path):
    job = generated(tmp_path)["jobs"]["nightly"]
    restore, save = (step_using(job, f"actions/cache/{verb}") for verb in ("restore", "save"))
    order = [step.get("name") or step for step in job["steps"]]
    assert order.index(restore) < order.index("Check") < order.index(save)
    assert save["if"] == "always()"
    assert restore["with"].items() > save["with"].items()
    assert "github.run_id" in save["with"]["key"]
    prefix = restore["with"]["restore-keys"]
    assert save["with"]["key"].startswith(prefix)
    namesake = step_using(generated(tmp_path, "mine-2")["jobs"]["nightly"], "actions/cache/save")
    assert not namesake["with"]["key"].startswith(prefix)
    kept = {Settings().kept_corpus, Settings().saved_failures.parent}
    assert set(map(Path, save["with"]["path"].split())) == kept
    assert "--stepcheck-time=" in job["env"]["PYTEST_ADDOPTS"]  # Only a timed run reads the corpus.


def test_the_generated_job_checks_and_summarises(tmp_path):
    job = generated(tmp_path)["jobs"]["pull-request"]
    install, check, summarise = scripts_of(job)
    for source in ("", "stepcheck", "stepcheck==0.1.0"):
        refusing = f"python() {{ exit 99; }}\n{install}"
        assert run_step(tmp_path, refusing, STEPCHECK_SOURCE=source) == 1
    assert f"hypothesis=={version('hypothesis')}" in install
    commit = "git -c user.name=test -c user.email=test@example.invalid commit -q --allow-empty -m x"
    assert run_step(tmp_path, f"git init -q; git add .; {commit}; {commit}") == 0
    flags = f"{job['env']['PYTEST_ADDOPTS']} {BRIEF}"
    assert run_step(tmp_path, check, PYTEST_ADDOPTS=flags, PYTEST_XDIST_AUTO_NUM_WORKERS="0") == 0
    assert run_step(tmp_path, summarise) == 0
    assert (tmp_path / "page.md").read_text().startswith("## stepcheck: mine passes")
    assert "Compared with the base revision" in (tmp_path / "page.md").read_text()


@pytest.mark.parametrize(
    ("body", "status", "heading"),
    [
        ("pass", 0, "passes"),
        ("def release(self, sequence): sequence.computed = 0", 1, "fails"),
        ("not Python", 4, "no verdict"),
    ],
)
def test_the_action_keeps_the_status_and_writes_the_page(project, body, status, heading):
    project.engine(body)
    project.write("$(my) report/summary.md", "## stepcheck: stale passes\n")
    inputs = DEFAULTS | {"engine": "mine.py:Mine", "flags": BRIEF, "report": "$(my) report"}
    step = ACTION["runs"]["steps"][0]
    assert "${{" not in step["run"]
    environment = {
        name: inputs[re.fullmatch(r"\$\{\{ inputs\.(\S+) }}", value)[1]]
        for name, value in step["env"].items()
    }
    assert run_step(project.root, step["run"], **environment) == status
    assert heading in (project.root / "page.md").read_text().splitlines()[0]
    assert (project.root / "outputs").read_text() == f"report={project.root / inputs['report']}\n"
    assert (project.root / inputs["report"] / "junit.xml").exists()
