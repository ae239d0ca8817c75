"""From the name that a user types to an `Engine` class."""

import importlib
import importlib.util
import sys
from functools import cache, reduce
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, TypeGuard, TypeVar

from stepcheck.engines.remote import command_engine, python_engine
from stepcheck.files import pyproject
from stepcheck.files.errors import InputError
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, adapter_fault, unknown

T = TypeVar("T")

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

    location: str
    folder: Path
    origin: str = ""
    """What gave it its name."""


def named_engines(start: Path) -> dict[str, Address]:
    """Built-in names, then entry points, then the nearest pyproject.toml. A later one wins."""
    names = {name: Address(location, start, "built in") for name, location in BUILT_IN.items()}
    for point in entry_points(group="stepcheck.engines"):
        origin = f"entry point of {point.dist.name}" if point.dist else "entry point"
        names[point.name] = Address(point.value, start, origin)
    table = pyproject.nearest(start)
    for name, location in table.engines.items():
        names[name] = Address(location, table.file.parent, str(table.file))
    return names


def find_engine(name: str, start: Path, python: str | None = None) -> type[Engine]:
    """With `python`, that interpreter looks the name up, since it has entry points of its own."""
    names = {} if ":" in name else named_engines(start)
    location, folder, _ = names.get(name, Address(name, start))
    if location.startswith("exec:"):
        if python:
            raise InputError(f"{location} is a command, so it cannot be given an interpreter")
        return command_engine(location.removeprefix("exec:"), folder)
    if python:
        return python_engine(python, name, start)
    if ":" not in name and name not in names:
        hint = "It can also be package.module:Class, path/to/file.py:Class or exec:COMMAND."
        raise InputError(f"{unknown('engine', name, names).rstrip('.')} ({hint})")
    return find_class(location, folder, Engine)


def find_class(location: str, folder: Path, base: type[T]) -> type[T]:
    source, _, attribute = location.rpartition(":")
    if not source or not attribute:
        raise InputError(f"{location!r} is not of the form module:Class or file.py:Class")
    module = _import(source, folder)
    try:
        found: object = reduce(getattr, attribute.split("."), module)
    except AttributeError as error:
        choices = [key for key, value in vars(module).items() if _extends(value, base)]
        raise AdapterError(f"{source}: {unknown('class', attribute, choices)}") from error
    if not _extends(found, base):
        raise AdapterError(f"{location} is not a subclass of stepcheck.{base.__name__}")
    return found


def _extends(value: object, base: type[T]) -> TypeGuard[type[T]]:
    return isinstance(value, type) and issubclass(value, base) and value is not base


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


@cache  # One file may hold an engine and several rules.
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
