"""The suite works when it is installed, with no checkout and no torch."""

import shutil
import subprocess
import sys

import pytest

from tests.suite.project import CHECKOUT, Project


def source_copy(folder):
    """The working tree as a git repository, so that changes not yet committed are tested."""
    for name in ("spec", "reference_impl", "kernels", "adapters", "conformance"):
        shutil.copytree(CHECKOUT / name, folder / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        subprocess.run([*git, *command], check=True)
    return folder


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_elsewhere(tmp_path, origin):
    source = source_copy(tmp_path / "source")
    requirement = f"git+{source.as_uri()}"
    if origin == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--wheel", source], check=True)
        [requirement] = (source / "dist").glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    project = Project(tmp_path / "elsewhere", tmp_path / "venv/bin/python")
    assert project.run("pip", "install", "--no-compile", requirement)[0] == 0
    shutil.rmtree(source)

    assert project.run("pip", "show", "torch")[0] == 1
    command = ("pytest", "--pyargs", "stepcheck", "--engine=reference", "--stepcheck-scenarios=300")
    status, output = project.run(*command)
    assert status == 0, output
    assert "kv-integrity" in project.with_verdict("pass")
