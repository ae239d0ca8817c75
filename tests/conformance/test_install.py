"""The suite works when it is installed, with no checkout and no torch."""

import json
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

from tests.project import CHECKOUT, Project

ROOTS = ("spec", "reference_impl", "kernels", "adapters", "conformance")
LEAK_ON_ABORT = (
    "pop(request_id, None):\n            self.release(sequence)",
    "pop(request_id, None):\n            del sequence",
)
LEAK_ON_STOP = ('finish = "stop"', 'finish = "stop"; sequence.blocks.pop()')


@pytest.fixture
def source(tmp_path):
    """The working tree as a git repository, so that changes not yet committed are tested."""
    folder, litter = tmp_path / "source", shutil.ignore_patterns("__pycache__", "target")
    for name in (*ROOTS, "examples"):
        shutil.copytree(CHECKOUT / name, folder / name, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], check=True)
    return folder


def installed(folder, requirement):
    """An empty repository, and an environment with nothing but `requirement`."""
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--no-compile", requirement], check=True)
    assert not list(folder.glob("venv/lib/*/site-packages/torch"))
    return Project(folder / "elsewhere", python, empty=True)


def test_installed_from_git(tmp_path, source):
    project = installed(tmp_path, f"git+{source.as_uri()}")
    shutil.rmtree(source)
    command = ("pytest", "--pyargs", "stepcheck", "--engine=reference", "--stepcheck-scenarios=300")
    status, output = project.run(*command)
    assert status == 0, output
    assert "kv-integrity" in project.with_verdict("pass")


def data_files(source):
    """Templates, scenarios, the protocol's schema: all that is in a package and is not code."""
    return {
        str(path.relative_to(source / root))
        for root in ROOTS
        for path in (source / root).glob("stepcheck*/**/*")
        if path.is_file() and path.suffix != ".py"
    }


def test_a_users_whole_journey_from_the_wheel(tmp_path, source):
    subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True)
    [wheel] = (source / "dist").glob("*.whl")
    with ZipFile(wheel) as archive:
        shipped = set(archive.namelist())
    assert {"stepcheck_adapters/stdio/protocol.schema.json", *data_files(source)} <= shipped
    project = installed(tmp_path, wheel)
    shutil.rmtree(source)

    assert project.run("stepcheck", "init", "mine")[0] == 0
    adapter = project.root / "conformance/engine_mine.py"
    healthy = adapter.read_text()

    def gate(expected, *leaks, flags=()):
        text = healthy
        for old, new in leaks:
            assert text.count(old) == 1
            text = text.replace(old, new)
        adapter.write_text(text)
        status, output = project.suite("--stepcheck-scenarios=200", *flags, engine="mine")
        assert status == expected, output
        return output

    def smallest_leak():
        file = project.report()["rules"]["reclaim"]["scenario"]
        return json.loads((project.root / ".stepcheck" / file).read_text())["requests"]

    gate(0)
    assert "reclaim" in project.with_verdict("pass")

    gate(1, LEAK_ON_ABORT)
    assert len(smallest_leak()) <= 2
    assert any("aborts" in request for request in smallest_leak())

    gate(0, LEAK_ON_ABORT, flags=["--stepcheck-accept=abort leaks"])
    gate(0, LEAK_ON_ABORT)
    assert "reclaim" in project.with_verdict("known")

    gate(1, LEAK_ON_ABORT, LEAK_ON_STOP)
    assert "reclaim" in project.with_verdict("fail")
    [request] = smallest_leak()
    assert "stop_token" in request and "aborts" not in request

    assert "no longer breaks reclaim: remove this entry (abort leaks)" in gate(1)
