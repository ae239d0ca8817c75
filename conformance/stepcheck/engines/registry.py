"""From the name that a user types to an `Engine` class."""

import importlib
import importlib.util
import os
import site
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, reduce
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType
from typing import NamedTuple, NoReturn, TypeGuard, TypeVar

from stepcheck.engines.remote import command_engine, python_engine
from stepcheck.engines.secrets import masked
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
    "vllm-real-runner": "stepcheck_adapters.vllm_real_runner:VLLMRealRunner",
    "vllm-offload": "stepcheck_adapters.vllm:VLLMOffload",
    "vllm-nixl": "stepcheck_adapters.vllm:VLLMNixl",
    "sglang": "stepcheck_adapters.sglang:SGLang",
    "transformers": "stepcheck_adapters.transformers:Transformers",
    "deepinfer": "stepcheck_adapters.deepinfer:DeepInfer",
    "nano-vllm": "stepcheck_adapters.nano_vllm:NanoVLLM",
    "lmdeploy": "stepcheck_adapters.lmdeploy:LMDeploy",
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


def address_of(name: str, start: Path) -> Address:
    return ({} if ":" in name else named_engines(start)).get(name, Address(name, start))


def find_engine(name: str, start: Path, python: str | None = None) -> type[Engine]:
    """With `python`, that interpreter looks the name up, since it has entry points of its own."""
    location, folder, origin = address_of(name, start)
    if location.startswith("exec:"):
        if python:
            raise InputError(f"{masked(name)} is a command, so it cannot be given an interpreter")
        return command_engine(location.removeprefix("exec:"), folder)
    if python:
        return python_engine(python, name, start)
    if ":" not in name and not origin:
        hint = "It can also be package.module:Class, path/to/file.py:Class or exec:COMMAND."
        raise InputError(f"{unknown('engine', name, named_engines(start)).rstrip('.')} ({hint})")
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
        with _contained():
            if source.endswith(".py"):
                return _import_file((folder / source).resolve())
            _search_also(folder)
            return importlib.import_module(source)
    except (AdapterError, KeyboardInterrupt):
        raise
    except BaseException as error:  # Such as `pytest.importorskip`, which would skip the suite.
        raise adapter_fault(f"loading {source}", error) from error


@contextmanager
def _contained() -> Iterator[None]:
    """While an adapter is imported, it cannot end the process, and no warning is an error."""
    real_exit, importers = os._exit, {os.getpid()}

    def raising_exit(status: int) -> NoReturn:
        if os.getpid() in importers:
            raise SystemExit(status)
        real_exit(status)

    os._exit = raising_exit
    try:
        with warnings.catch_warnings(action="default"):
            yield
    finally:
        os._exit = real_exit
        importers.clear()


@cache  # One file may hold an engine and several rules.
def _import_file(path: Path) -> ModuleType:
    """Import it as a script would be run, with its neighbours importable."""
    # A file that is named after the engine that it wraps must not hide that engine.
    is_namesake = path.stem.isidentifier() and importlib.util.find_spec(path.stem) is not None
    _search_also(path.parent, last=is_namesake)
    name = f"stepcheck_engine_{path.stem}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _search_also(folder: Path, last: bool = False) -> None:
    """As for `python` started there, a working tree comes before an installed copy of it."""
    if str(folder) not in sys.path:
        installed = () if last else (*site.getsitepackages(), site.getusersitepackages())
        places = (at for at, entry in enumerate(sys.path) if entry in installed)
        sys.path.insert(next(places, len(sys.path)), str(folder))
