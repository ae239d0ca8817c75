"""`stepcheck init`, `stepcheck rules` and `stepcheck engines`."""

import json
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from stepcheck.cli.install_source import source_of
from stepcheck.cli.main import main
from stepcheck.files import pyproject
from stepcheck_spec.rules.catalogue import RULES
from tests.project import CHECKOUT, Project

TARGET = "conformance/engine_mine.py:MinimalEngine"
SETTINGS = Path("pyproject.toml")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def stepcheck(*arguments):
    result = CliRunner().invoke(main, arguments, catch_exceptions=False)
    return result.exit_code, result.output


def tree():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def refused(*arguments):
    before = tree()
    status, output = stepcheck("init", *arguments)
    assert (status, tree()) == (2, before)
    return output


def test_the_engine_is_the_example_under_its_new_name():
    assert stepcheck("init", "mine")[0] == 0
    _, docstring, code = Path("conformance/engine_mine.py").read_text().split('"""', 2)
    assert code == (CHECKOUT / "examples/minimal_engine.py").read_text().split('"""', 2)[2]
    assert "--engine=mine`" in docstring
    assert "Copy it" not in docstring


def test_a_second_engine_shares_the_tests_and_the_scenarios():
    stepcheck("init", "mine")
    before = tree()
    assert stepcheck("init", "2nd-Try")[0] == 0
    assert {str(path) for path, content in tree().items() if before.get(path) != content} == {
        "pyproject.toml",
        "conformance/engine_2nd_Try.py",
        ".github/workflows/stepcheck-2nd-Try.yml",
    }
    assert pyproject.nearest(Path.cwd()).engines.keys() == {"mine", "2nd-Try"}


def test_a_package_in_a_larger_repository_keeps_its_own_folder(tmp_path):
    Path("pytest.ini").touch()
    project = Project(tmp_path / "package", empty=True)
    project.write("tests/test_engine.py", "def test_mine(): pass")
    assert project.run("stepcheck", "init", "mine")[0] == 0
    flags = "--engine=mine", "--stepcheck-scenarios=10", "--stepcheck-accept=none"
    status, output = project.run("pytest", *flags)
    assert status == 0, output
    assert Path("package/conformance/baseline/mine/baseline.json").exists()


@pytest.mark.parametrize("name", ["", "../up", "a b", "a.b", "a:b", "é", "_a", "a\n", "a" * 65])
def test_an_odd_name_is_refused(name):
    assert "cannot name an engine" in refused(name)


def test_a_name_is_not_taken_twice():
    assert "--template vllm" in refused("vllm")
    stepcheck("init", "my-own")
    assert "is taken" in refused("my-own")
    assert "overwrite conformance/engine_my_own.py" in refused("my_own")


@pytest.mark.parametrize(
    "obstacle",
    [
        "conformance",
        "conformance/engine_mine.py",
        "conformance/test_stepcheck.py",
        ".github",
        ".github/workflows/stepcheck-mine.yml",
    ],
)
def test_nothing_is_overwritten_and_nothing_is_left_behind(obstacle):
    Path(obstacle).parent.mkdir(parents=True, exist_ok=True)
    Path(obstacle).write_text("mine")
    output = refused("mine")
    assert "nothing was written" in output
    assert obstacle in output


@pytest.mark.parametrize(
    "content",
    [
        "",
        '[project]\nname = "é"  # no line end',
        '\ufeff[project]\r\nname = "windows"\r\n',
        "[tool.stepcheck]\nrules = []\n[tool.other]\nlimit = nan\n",
        '[ tool.stepcheck."engines" ]  # ours\nold = "a:B"\n\n[tool.ruff]\nfix = true\n',
        'note = """\n[tool.stepcheck.engines]\n"""\n[tool.stepcheck.engines]',
        "# [tool.stepcheck.engines]\n",
    ],
)
def test_a_pyproject_keeps_all_that_it_had(content):
    SETTINGS.write_bytes(content.encode())
    assert stepcheck("init", "mine")[0] == 0
    after = SETTINGS.read_bytes().decode()
    lines = iter(after.splitlines())
    assert all(line in lines for line in content.splitlines())
    assert after.count("\r\n") == after.count("\n") * ("\r" in content)
    assert tomllib.loads(after.lstrip("\ufeff"))["tool"]["stepcheck"]["engines"]["mine"] == TARGET


def test_a_pyproject_keeps_its_link_and_its_permissions():
    real = Path("real.toml")
    real.touch(mode=0o600)
    SETTINGS.symlink_to(real)
    assert stepcheck("init", "mine")[0] == 0
    assert TARGET in real.read_text()
    assert real.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[project", "not valid TOML"),
        ("[project]".encode("utf-16"), "in UTF-8"),
        (b"tool = 1", "must be a table"),
        (b"[tool.stepcheck.engine]", "did you mean 'engines'?"),
        (b"[tool.stepcheck.engines]\nold = 1", "takes lines like"),
        (b'[tool.stepcheck]\nrules = "a.py:B"', "takes a list"),
        (b'[tool.stepcheck]\nengines = {old = "a:B"}', "under a header"),
    ],
)
def test_a_pyproject_that_cannot_be_extended_is_left_alone(content, message):
    SETTINGS.write_bytes(content)
    assert message in refused("mine")


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("https://example.org/a.git", "git+https://example.org/a.git@c0ffee"),
        ("https://me:secret@example.org/a?token=secret", "git+https://example.org/a@c0ffee"),
        ("https://example.org:8443/a", "git+https://example.org:8443/a@c0ffee"),
        ("ssh://git@example.org/a", "git+https://example.org/a@c0ffee"),
        ("ssh://me@example.org:2222/a.git", "git+https://example.org/a.git@c0ffee"),
        (
            'https://example.org/"${{ a }}',
            "git+https://example.org/%22%24%7B%7B%20a%20%7D%7D@c0ffee",
        ),
        ("file:///home/me/a", None),
    ],
)
def test_a_workflow_is_pinned_to_the_installed_commit(url, source):
    record = {"url": url, "vcs_info": {"vcs": "git", "commit_id": "c0ffee"}}
    assert source_of(json.dumps(record)) == source


def test_every_rule_is_listed_and_shown():
    assert [line.split()[0] for line in stepcheck("rules")[1].splitlines()[1:]] == list(RULES)
    for id, rule in RULES.items():
        status, output = stepcheck("rules", id)
        assert status == 0
        assert all(f"\n{clause}: " in output for clause in rule.clauses)
    status, output = stepcheck("rules", "reclaimed")
    assert status == 2
    assert "did you mean 'reclaim'?" in output


def test_engines_are_listed_without_being_imported(project):
    project.write("pyproject.toml", 'tool.stepcheck.engines.mine = "mine.py:Mine"')
    project.write("mine.py", "open('imported', 'w')")
    project.write("nanovllm/__init__.py", "open('imported', 'w')")
    status, output = project.run("stepcheck", "engines")
    lines = {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines()}
    assert status == 0
    assert lines["mine"] == f"{project.root / SETTINGS} mine.py:Mine"
    assert lines["nano-vllm"].startswith("built in, installed")
    assert not Path("imported").exists()
