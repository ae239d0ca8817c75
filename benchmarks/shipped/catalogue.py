"""Collects the `BUGS` of every module of a part, so that a new family needs no entry elsewhere."""

import pkgutil
from importlib import import_module

from benchmarks.shipped.bug import Bug

DEVELOPMENT, SEALED, INVENTED = PARTS = "development", "sealed", "invented"
"""No release had the bugs of the last, so they are counted apart."""


def families(part: str) -> dict[str, tuple[Bug, ...]]:
    package = import_module(f"{__package__}.{part}")
    names = [module.name for module in pkgutil.iter_modules(package.__path__)]
    return {name: import_module(f"{package.__name__}.{name}").BUGS for name in names}


def bugs(part: str) -> list[Bug]:
    return [bug for family in families(part).values() for bug in family]
