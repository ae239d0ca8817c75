"""From the name that a user types to an `Engine` class."""

import importlib
import importlib.util
import sys
import tomllib
import traceback
from functools import reduce
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from stepcheck.errors import InputError
from stepcheck.launch import command_engine, python_engine
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, unknown

BUILT_IN = {
    "reference": "stepcheck_adapters.reference:Reference",
    "reference-phased": "stepcheck_adapters.reference:PhasedReference",
    "reference-static": "stepcheck_adapters.reference:StaticReference",
    "vllm": "stepcheck_adapters.vllm:VLLM",
    "sglang": "stepcheck_adapters.sglang:SGLang",
    "transformers": "stepcheck_adapters.transformers:Transformers",
    "deepinfer": "stepcheck_adapters.deepinfer:DeepInfer",
    "nano-vllm": "stepcheck_adapters.nano_vllm:NanoVLLM",
}


class Address(NamedTuple):
    """`module:Class`, `file.py:Class` or `exec:COMMAND`, and the folder in which to look."""

    target: str
    folder: Path


def named_engines(start: Path) -> dict[str, Address]:
    """Built-in names, then entry points, then the nearest pyproject.toml. A later one wins."""
    installed = {point.name: point.value for point in entry_points(group="stepcheck.engines")}
    names = {name: Address(target, start) for name, target in (BUILT_IN | installed).items()}
    return names | _project_engines(start)


def find_engine(name: str, start: Path, python: str | None = None) -> type[Engine]:
    """With `python`, that interpreter looks the name up, since it has entry points of its own."""
    names = {} if ":" in name else named_engines(start)
    target, folder = names.get(name, Address(name, start))
    if target.startswith("exec:"):
        if python:
            raise InputError(f"{target} is a command, so it cannot be given an interpreter")
        return command_engine(target.removeprefix("exec:"), folder)
    if python:
        return python_engine(python, name, start)
    if ":" not in name and name not in names:
        hint = "It can also be package.module:Class, path/to/file.py:Class or exec:COMMAND."
        raise InputError(f"{unknown('engine', name, names).rstrip('.')} ({hint})")
    return _find_class(target, folder)


def _find_class(target: str, folder: Path) -> type[Engine]:
    source, _, attribute = target.rpartition(":")
    if not source or not attribute:
        raise InputError(f"{target!r} is not of the form module:Class or file.py:Class")
    module = _import(source, folder)
    try:
        engine: object = reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        engines = [key for key, value in vars(module).items() if _is_engine(value)]
        raise AdapterError(f"{source}: {unknown('class', attribute, engines)}") from error
    if not (isinstance(engine, type) and _is_engine(engine)):
        raise AdapterError(f"{target} is not a subclass of stepcheck.Engine")
    return engine


def _is_engine(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Engine) and value is not Engine


def _project_engines(start: Path) -> dict[str, Address]:
    files = (folder / "pyproject.toml" for folder in (start, *start.parents))
    file = next(filter(Path.is_file, files), None)
    if file is None:
        return {}
    try:
        tools = tomllib.loads(file.read_text(encoding="utf-8-sig")).get("tool", {})
    except ValueError as error:
        raise InputError(f"{file}: {error}") from error
    table = tools.get("stepcheck", {}).get("engines", {})
    if not isinstance(table, dict) or not all(isinstance(each, str) for each in table.values()):
        raise InputError(f'{file}: [tool.stepcheck.engines] takes lines like name = "module:Class"')
    return {name: Address(target, file.parent) for name, target in table.items()}


def _import(source: str, folder: Path) -> ModuleType:
    if source.endswith(".py") and not (folder / source).is_file():
        raise InputError(f"there is no file {folder / source}")
    try:
        if source.endswith(".py"):
            return _import_file((folder / source).resolve())
        _search_also(folder)
        return importlib.import_module(source)
    except AdapterError:
        raise
    except (Exception, SystemExit) as error:
        raise adapter_fault(f"loading {source}", error) from error


def _import_file(path: Path) -> ModuleType:
    """Import it as a script would be run, with its neighbours importable, but hiding no module."""
    _search_also(path.parent)
    name = f"stepcheck_engine_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_also(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


def adapter_fault(doing: str, error: BaseException) -> AdapterError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith("<")]
    place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return AdapterError(f"{doing} raised {type(error).__name__}: {error}{place}")
