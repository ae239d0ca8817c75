"""Which code an adapter really drives: the path and the version of each of its packages.

A green run says nothing if it checked an installed copy in place of the working tree. So every
report names what was imported. That is the adapter's own file, the packages that its profile says
it was tried on, and whatever else that file imports directly.
"""

import sys
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from types import ModuleType

from attrs import frozen

from stepcheck_spec.engine import Engine

_NO_ENGINES = {*sys.stdlib_module_names, "attr", "attrs", "numpy", "pytest", "hypothesis"}
_OURS = {"stepcheck", "stepcheck_adapters", "stepcheck_spec"}


@frozen
class Origin:
    name: str
    path: str
    version: str = ""
    untried: bool = False
    """The adapter names the versions that it has been tried on, and this is none of them."""

    def __str__(self) -> str:
        warning = ", WHICH THE ADAPTER WAS NEVER TRIED ON" if self.untried else ""
        return f"{self.name} {self.version or '(no version)'} at {self.path}{warning}"


def origins_of(engine: type[Engine]) -> tuple[Origin, ...]:
    tried_on = engine.profile.tried_on
    found: dict[str, Origin] = {}
    for name in (*tried_on, *_packages_behind(engine)):
        if (module := sys.modules.get(name)) and (path := _path(module)):
            version = _version(module, path)
            tried = tried_on.get(name)
            untried = bool(tried and version.partition("+")[0] not in tried)
            found.setdefault(str(path), Origin(path.stem, str(path), version, untried))
    return tuple(found.values())


def _packages_behind(engine: type[Engine]) -> Iterator[str]:
    """Those of its classes and, for a class that is not ours, those that its module imports."""
    for base in engine.__mro__:
        names = [base.__module__]
        if _package(base.__module__) not in _OURS:
            module = sys.modules.get(base.__module__)
            names += map(_home, vars(module).values() if module else ())
        yield from (name for name in map(_package, names) if name not in _NO_ENGINES | _OURS)


def _home(value: object) -> str:
    if isinstance(value, ModuleType):
        return value.__name__
    return str(getattr(value if callable(value) else type(value), "__module__", ""))


def _package(module: str) -> str:
    return module.partition(".")[0]


def _path(module: ModuleType) -> Path | None:
    """A package's folder, or a module's file."""
    places = [*vars(module).get("__path__", ()), vars(module).get("__file__")]
    return Path(places[0]).absolute() if places[0] else None


def _version(module: ModuleType, path: Path) -> str:
    """An installed copy's version would be wrong for a working tree, so look beside this one."""
    if isinstance(version := vars(module).get("__version__"), str):
        return version
    beside = metadata.distributions(name=module.__name__, path=[str(path.parent)])
    if installed := next(iter(beside), None):
        return installed.version
    with suppress(OSError, ValueError, KeyError):
        project = tomllib.loads(path.with_name("pyproject.toml").read_text(encoding="utf-8-sig"))
        return str(project["project"]["version"])
    return ""
