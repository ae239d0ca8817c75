"""A faulty engine is the real source with a small edit, loaded beside the real one."""

import builtins
import linecache
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from zlib import crc32

from attrs import evolve, field, frozen

from stepcheck_spec.converters import names, sequence
from stepcheck_spec.engine import Engine
from stepcheck_spec.scenario import Scenario


class Edit(NamedTuple):
    """Replace `old`, which must occur exactly once in the module, by `new`."""

    module: str
    old: str
    new: str


@frozen
class Fault:
    """One mistake in an engine that is otherwise correct."""

    name: str
    description: str
    base: type[Engine]
    edits: tuple[Edit, ...] = field(converter=sequence)
    rules: frozenset[str] = field(converter=names)
    """The rules that a run may be charged to. Which one depends on the scenario."""
    witness: Scenario
    """A scenario that shows it, reasoned from the edit and not found by a search."""
    upstream: str | None = None
    """The thread whose symptom it imitates."""
    held_out: bool = False
    """Kept from whoever tunes the search."""

    def engine(self) -> type[Engine]:
        """The faulty engine, which is also `benchmarks.faults:<name>`."""
        return _engine_of(self)


def together(faults: Sequence[Fault]) -> Fault:
    """One fault with all their edits, on the first one's engine."""
    edits = [edit for fault in faults for edit in fault.edits]
    return evolve(faults[0], name="+".join(fault.name for fault in faults), edits=edits)


def source_of(module: str) -> str:
    return Path(str(_spec(module).origin)).read_text(encoding="utf-8")


def edited(edits: Sequence[Edit]) -> dict[str, str]:
    """The new source of each module that the edits touch."""
    sources: dict[str, str] = {}
    for module, old, new in edits:
        source = sources.get(module) or source_of(module)
        if (matches := source.count(old)) != 1:
            raise ValueError(f"{old!r} occurs {matches} times in {module}, and must occur once")
        sources[module] = source.replace(old, new)
    return sources


def patched_engine(base: type[Engine], sources: Mapping[str, str]) -> type[Engine]:
    """A copy of `base`, in which these modules have this source. `sys.modules` is left alone.

    The reference package and the modules that define `base` are copied. The rest, the records and
    `Engine` among it, is shared.
    """
    defining = {cls.__module__ for cls in base.__mro__ if cls not in Engine.__mro__}
    copy = _PrivateCopy(defining, sources)
    engine: type[Engine] = getattr(copy.load(base.__module__), base.__name__)
    if unused := sorted(sources.keys() - copy.modules.keys()):
        raise ValueError(f"{base.__name__} is not built from {', '.join(unused)}")
    return engine


class _PrivateCopy:
    """Modules whose `from ... import ...` statements find each other's copies."""

    def __init__(self, defining: set[str], sources: Mapping[str, str]) -> None:
        self.modules: dict[str, ModuleType] = {}
        self._defining = defining
        self._sources = sources
        self._builtins = vars(builtins) | {"__import__": self._import}

    def load(self, name: str) -> ModuleType:
        if name not in self.modules:
            module = self.modules[name] = ModuleType(name)
            vars(module).update(__builtins__=self._builtins, __file__=_spec(name).origin)
            source = self._sources.get(name)
            exec(_real_code(name) if source is None else _new_code(name, source), vars(module))
        return self.modules[name]

    def _import(self, name: str, *args: Any, **kwargs: Any) -> ModuleType:
        if name in self._defining or name.partition(".")[0] == "stepcheck_reference":
            return self.load(name)
        return __import__(name, *args, **kwargs)


@cache
def _engine_of(fault: Fault) -> type[Engine]:
    engine = patched_engine(fault.base, edited(fault.edits))
    return type(fault.name, (engine,), {"__module__": __package__, "__doc__": fault.description})


def _spec(module: str) -> ModuleSpec:
    if (spec := find_spec(module)) is None:
        raise ValueError(f"there is no module {module}")
    return spec


@cache
def _real_code(module: str) -> CodeType:
    return compile(source_of(module), str(_spec(module).origin), "exec")


def _new_code(module: str, source: str) -> CodeType:
    """Under a file name of its own, so that a traceback quotes the edited lines."""
    filename = f"edit-{crc32(source.encode()):08x}/{module.replace('.', '/')}.py"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    return compile(source, filename, "exec")
