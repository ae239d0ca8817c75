"""Builds the two engines that a bug is judged on: the sound one, and the same with its edits.

A pinned release has defects of its own, which would be found in a bug's stead. So both engines have
the cures of their profile, and nothing is excused. Each function here changes the engine's code in
memory for good: call it in a process of its own.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module

from attrs import evolve

from benchmarks.shipped.apart import apart
from benchmarks.shipped.bug import Before, Bug, Host
from benchmarks.shipped.canary import Canary
from stepcheck.engines.target import Target
from stepcheck.failures.known import is_in_release
from stepcheck.run.sandbox import Sandbox
from stepcheck_adapters import patches
from stepcheck_adapters.cures import cured
from stepcheck_spec.engine import Engine
from stepcheck_spec.scenario import Scenario

_REMEMBERING = type(cache(print))


def sound(host: Host) -> type[Engine]:
    """The host's adapter, with its known defects cured."""
    stock: type[Engine] = pkgutil.resolve_name(host.adapter)
    origins = Target(host.adapter, stock).origins
    engine = cured(stock, [each for each in stock.profile.known if is_in_release(each, origins)])
    for base in engine.__mro__:  # Now, or each new worker would spend a second on them.
        for patch in vars(base).get("patches", ()):
            patches.apply(patch)
    return type(stock.__name__, (engine,), {"profile": evolve(stock.profile, known=())})


@contextmanager
def planted(bug: Bug, engine: type[Engine]) -> Iterator[tuple[Canary, Callable[[Scenario], bool]]]:
    """Edit a sound engine.

    Yields the bug's canary, and a function that says if a scenario conforms without the edits.
    """
    with apart(partial(_conforms, engine)) as conforms_unedited:
        canary = Canary()
        for edit in bug.edits:
            vars(import_module(edit.function.partition(":")[0]))["canary"] = canary
            patches.apply(edit.as_patch() if isinstance(edit, Before) else edit)
        _forget_what_fit_answered()
        yield canary, conforms_unedited


def _forget_what_fit_answered() -> None:
    """An adapter may remember what the unedited start-up check said of a config."""
    modules = [each for name, each in sys.modules.items() if name.startswith("stepcheck_adapters.")]
    for value in (value for module in modules for value in vars(module).values()):
        if isinstance(value, _REMEMBERING) and value.__module__.startswith("stepcheck_adapters."):
            value.cache_clear()


def _conforms(engine: type[Engine], scenario: Scenario) -> bool:
    """A faulty start-up check accepts configs that the sound one does not, so it is fitted anew."""
    with Sandbox(engine) as sandbox:
        return sandbox.play(Target(engine.__name__, engine).adapt(scenario)).violation is None
