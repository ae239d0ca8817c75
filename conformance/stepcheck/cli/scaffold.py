"""The files that put an engine under the suite, written all together or not at all."""

import re
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import version
from os.path import lexists
from pathlib import Path
from typing import NamedTuple

import stepcheck_adapters
from stepcheck.engines.registry import named_engines
from stepcheck.files import pyproject
from stepcheck.files.errors import InputError

_FOLDER = Path(__file__).parent / "templates"
_CONNECTOR = Path(stepcheck_adapters.__file__).parent / "vllm/connectors/store.py"
"""All of it but its docstring goes into the template for a connector."""
_SUITE = "from stepcheck.suite import *"
_UNSET = '""  # TO DO'


class Template(NamedTuple):
    engine: str
    """The class of the adapter."""
    packages: str
    """What the workflow installs beside stepcheck."""


TEMPLATES = {
    "minimal": Template("MinimalEngine", "pytest-xdist"),
    "vllm": Template("MyEngine", "pytest-xdist vllm==0.35.0"),
    "vllm-connector": Template("MyEngine", "pytest-xdist vllm==0.35.0"),
}


def scaffold(root: Path, name: str, template: str, source: str | None) -> list[Path]:
    """Returns the new files, the adapter first. The pyproject.toml gains an entry besides."""
    _check_name(name, root)
    adapter = Path("conformance", f"engine_{name.replace('-', '_')}.py")
    files = {
        adapter: _adapter(name, template),
        **_shared_files(root),
        Path(".github/workflows", f"stepcheck-{name}.yml"): _workflow(name, template, source),
    }
    if taken := [str(path) for path in files if lexists(root / path)]:
        raise InputError(f"nothing was written, so as not to overwrite {', '.join(taken)}")
    location = f"{adapter}:{TEMPLATES[template].engine}"
    settings = pyproject.with_engine(root / pyproject.NAME, name, location)
    _write(root, files, settings)
    return list(files)


def _check_name(name: str, root: Path) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        raise InputError(
            f"{name!r:.80} cannot name an engine: use up to 64 of a-z, A-Z, 0-9, - and _, "
            "the first a letter or a digit"
        )
    if other := named_engines(root).get(name):
        hint = "; to start from vLLM, give another name and --template vllm" * (name == "vllm")
        raise InputError(f"the name {name!r} is taken ({other.origin}){hint}")


def _adapter(name: str, template: str) -> str:
    """The minimal template is a link to the example, whose docstring speaks of the checkout."""
    text = _fill(
        f"{template}.py", NAME=name, CONNECTOR=_CONNECTOR.read_text("utf-8").split('"""\n\n', 1)[1]
    )
    return text.replace(" Copy it to start your own.", " Edit it into your own.").replace(
        "examples/minimal_engine.py:MinimalEngine", name
    )


def _shared_files(root: Path) -> dict[Path, str]:
    """Those that an earlier engine has not brought already."""
    files = {}
    tests = filter(Path.is_file, (root / "conformance").glob("test_*.py"))
    if not any(_SUITE.encode() in test.read_bytes() for test in tests):
        # pytest refuses two test files of one name, and an engine may well have a test_engine.py.
        files[Path("conformance/test_stepcheck.py")] = f"{_SUITE}  # noqa: F403\n"
    scenarios = Path("conformance/scenarios")
    if not any((root / scenarios).rglob("*.json")):
        files[scenarios / "abort-between-chunks.json"] = _fill("scenario.json")
    return files


def _workflow(name: str, template: str, source: str | None) -> str:
    packages = TEMPLATES[template].packages
    return _fill(
        "workflow.yml",
        NAME=name,
        SOURCE=f'"{source}"' if source else _UNSET,
        INSTALL=_fill("install.yml", PACKAGES=packages, HYPOTHESIS=version("hypothesis")).rstrip(),
        CHECK=_fill("check.yml", NAME=name).rstrip(),
    )


def _fill(file: str, **values: str) -> str:
    text = (_FOLDER / f"{file}.in").read_text(encoding="utf-8")
    return re.sub(r"@([A-Z]+)@", lambda blank: values[blank[1]], text)


def _write(root: Path, files: Mapping[Path, str], settings: bytes) -> None:
    with ExitStack() as undo:
        for path, text in files.items():
            for folder in reversed(path.parents):
                if not (root / folder).is_dir():
                    (root / folder).mkdir()
                    undo.callback((root / folder).rmdir)
            with (root / path).open("x", encoding="utf-8") as file:
                undo.callback((root / path).unlink)
                file.write(text)
        pyproject.replace(root / pyproject.NAME, settings)
        undo.pop_all()
