"""Builds the engines that a failure is compared on: the cured one, and the stock one.

A cure is put directly above the class whose profile lists it, since that is where the defect is.
A subclass of that class keeps all its own methods on top, so a cure cannot mend a bug of theirs.
"""

import sys
from collections.abc import Iterable

from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known, Profile


def declarer(engine: type[Engine], known: Known) -> type[Engine]:
    """The most basic of the engine's classes whose own profile lists the defect."""
    for base in reversed(engine.__mro__):
        profile = vars(base).get("profile")
        if isinstance(profile, Profile) and any(
            each.scenario == known.scenario for each in profile.known
        ):
            return base
    return engine


def cured(engine: type[Engine], entries: Iterable[Known]) -> type[Engine]:
    """The engine with these defects mended, and with its own profile."""
    pairs = [(declarer(engine, known), known.cure) for known in entries if known.cure]
    pairs.sort(key=lambda pair: engine.__mro__.index(pair[0]))
    try:
        bases = [_above(owner, cure) for owner, cure in dict.fromkeys(pairs)]
        if not any(issubclass(base, engine) for base in bases):
            bases.insert(0, engine)
        return type(engine.__name__, tuple(bases), {"profile": engine.profile})
    except TypeError as error:
        names = ", ".join(cure.__name__ for _, cure in pairs)
        raise AdapterError(
            f"the cure {names} cannot be put on top of {engine.__name__}. Make it a subclass that "
            "replaces only what is wrong, or it would excuse every other bug too"
        ) from error


def _above(owner: type, cure: type) -> type:
    return cure if issubclass(cure, owner) else type(cure.__name__, (cure, owner), {})


def stock_of(engine: type[Engine], known: Known) -> type[Engine]:
    """The built-in adapter that is nearest to the engine, among those that have the defect."""
    owner = declarer(engine, known)
    own = (base for base in engine.__mro__ if issubclass(base, owner) and "profile" in vars(base))
    return next((base for base in own if _is_built_in(base)), owner)


def _is_built_in(adapter: type) -> bool:
    module = sys.modules.get(adapter.__module__)
    is_ours = adapter.__module__.startswith(f"{__package__}.")
    return is_ours and getattr(module, adapter.__name__, None) is adapter
