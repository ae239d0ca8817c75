"""`scenarios`: the suite's generator, as a Hypothesis strategy for tests of the user's own.

Every choice in a scenario is one that Hypothesis makes, so its shrinker and its database work as
for any other strategy. This module reads the user's arguments. `generators.narrowing` keeps the
promises that they ask for. docs/how-to/property-tests.md has examples.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from attrs import evolve
from hypothesis import reject
from hypothesis import strategies as st

from stepcheck.engines.in_tests import target_for
from stepcheck.files.errors import InputError
from stepcheck.generators.narrowing import Narrowing, naming_problems
from stepcheck.generators.strategies import ShrinkableChoices
from stepcheck.run.deadline import outside_the_health_check
from stepcheck_spec.engine import Engine
from stepcheck_spec.scenario import Scenario

__all__ = ["scenarios"]


def scenarios(
    engine: type[Engine] | str,
    *,
    features: Iterable[str] | None = None,
    always: Iterable[str] = (),
    config: Mapping[str, Any] | None = None,
) -> st.SearchStrategy[Scenario]:
    """Scenarios that an adapter class, or the engine of that name, can take.

    `features` are the only ones that a scenario may use, by default all that the engine declares.
    `always` are those that every scenario uses. `config` pins fields of the config, each to a value
    or to a strategy, and so for each of its `options`.

    Raises `InputError` if there is no such scenario. For a value that comes from a strategy, that
    happens when it is drawn.
    """
    target, pins = target_for(engine), {} if config is None else config
    if not isinstance(pins, Mapping):
        raise InputError(f"config takes a dict such as {{'block_size': 4}}, not {pins!r:.80}")
    for problem in naming_problems(target, pins):
        raise InputError(problem)
    allowed = target.profile.features if features is None else _names("features", features)
    constants = {name: value for name, value in pins.items() if not _varies(value)}
    narrowing = Narrowing(target, allowed, _names("always", always), constants)
    if len(constants) == len(pins):  # Or what `fit` keeps may depend on the values to come.
        narrowing.suitable_config()

    @st.composite
    def scenarios(draw: st.DrawFn) -> Scenario:
        pinned = _drawn(draw, pins)
        with outside_the_health_check():
            scenario = evolve(narrowing, pinned=pinned).draw(ShrinkableChoices(draw))
        if scenario is None:
            reject()
        return scenario

    return scenarios()


def _names(argument: str, features: Iterable[str]) -> frozenset[str]:
    if isinstance(features, str):
        raise InputError(f"{argument} takes a list, such as [{str(features)!r}]")
    return frozenset(features)


def _varies(value: object) -> bool:
    if isinstance(value, Mapping):
        return any(map(_varies, value.values()))
    return isinstance(value, st.SearchStrategy)


def _drawn(draw: st.DrawFn, value: Any) -> Any:
    """The value, with each strategy in it replaced by a draw."""
    if isinstance(value, Mapping):
        return {name: _drawn(draw, each) for name, each in value.items()}
    return draw(value) if isinstance(value, st.SearchStrategy) else value
