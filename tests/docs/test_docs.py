"""The manual's links lead somewhere, and its examples that need no other engine run."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.command import stepcheck
from tests.project import CHECKOUT, Project

PAGES = [CHECKOUT / "README.md", CHECKOUT / "spec/SPEC.md", *sorted(CHECKOUT.glob("docs/**/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (CHECKOUT / "docs" / page).read_text(), re.S)


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_has_its_target(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_every_page_is_in_the_readme():
    listed = re.findall(r"\(docs/([\w/-]+\.md)", PAGES[0].read_text())
    assert {str(page.relative_to(CHECKOUT / "docs")) for page in PAGES[2:]} == set(listed)


EXCERPTS = {"write-an-adapter.md", "add-a-feature.md"}
"""These pages quote parts of larger files, whose other names are defined out of sight."""


def test_no_python_example_uses_a_name_that_it_lacks(tmp_path):
    """This also reaches the examples that cannot run here. One may build on those above it."""
    for page in PAGES:
        if page.name not in EXCERPTS:
            (tmp_path / f"{page.stem}.py").write_text("\n".join(blocks(page, "python")))
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select=F821", "."]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    "page",
    ["how-to/explain.md", "how-to/recordings.md", "tutorial/scheduling.md", "how-to/workloads.md"],
)
def test_the_commands_on_the_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(CHECKOUT / "examples", tmp_path / "examples", ignore=lambda *_: ["target"])
    monkeypatch.chdir(tmp_path)
    commands = "".join(each for each in blocks(page, "sh") if "examples/" in each).splitlines()
    assert commands
    for command in commands:
        result = stepcheck(*shlex.split(command, comments=True)[1:])
        assert result.exit_code == 0, result.output


@pytest.mark.parametrize(
    "page",
    ["explanation/executor.md", "explanation/kernels.md", "explanation/reference-scheduler.md"],
)
def test_the_first_python_example_runs(page):
    pytest.importorskip("torch")
    exec(blocks(page, "python")[0], {})


def test_the_example_policy_conforms(tmp_path):
    project = Project(tmp_path)
    project.write("mine.py", blocks("explanation/reference-scheduler.md", "python")[1])
    status, output = project.suite("--stepcheck-scenarios=100")
    assert status == 0, output


def test_the_example_rule_is_broken_and_then_waived(tmp_path):
    project, page = Project(tmp_path), "how-to/add-a-rule.md"
    for file in blocks(page, "python") + blocks(page, "toml"):
        project.write(file.splitlines()[0].removeprefix("# "), file)
    for command, verdict in zip(blocks(page, "sh"), ["fail", "waived"], strict=True):
        _, output = project.run(*shlex.split(command))
        assert project.with_verdict(verdict) == {"two-starts"}, output


def test_the_example_traffic_plays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = "how-to/workloads.md"
    (tmp_path / "traffic.csv").write_text(blocks(page, "csv")[0])
    [command] = (each for each in blocks(page, "sh") if "traffic.csv" in each)
    result = stepcheck(*shlex.split(command)[1:])
    assert result.exit_code == 0, result.output
