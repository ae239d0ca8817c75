"""The manual's links lead somewhere, and its examples that need no other engine run."""

import re
import shlex
import shutil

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
