"""Loads the rules that a pyproject.toml lists, and holds an engine to them."""

import inspect
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from attrs import fields

from stepcheck.engines.profiles import misplaced_profile
from stepcheck.engines.registry import find_class
from stepcheck.files import pyproject
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, unknown
from stepcheck_spec.features.catalogue import ACTIONS, NOTICES
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.catalogue import RULES
from stepcheck_spec.rules.own import Listed, ProjectProfile, Rule

_RESERVED = {*RULES, "baseline", "evidence", "not-deterministic", "not-repeated", "report"}
"""An id names a test, and a file in the report's folder."""
_HOOKS = {
    *(name for name in vars(Rule) if name.startswith("on_")),
    *(f"on_{action.name}" for action in ACTIONS),
    *(f"on_{notice.name}" for notice in NOTICES),
}


def listed_rules(*starts: Path) -> tuple[Listed, ...]:
    """Those of the project around each of these folders."""
    tables = {table.file.resolve(): table for table in map(pyproject.nearest, starts)}
    locations = [(each, file.parent) for file, table in tables.items() for each in table.rules]
    rules: list[Listed] = []
    for location, folder in locations:
        kind = find_class(location, folder, Rule)
        if problem := next(_problems(kind, _RESERVED | {rule.id for rule in rules}), None):
            raise AdapterError(f"the rule {location}: {problem}")
        summary = inspect.cleandoc(kind.__doc__ or "")
        rules.append(Listed(kind.id, summary, str(kind.exercised_when), kind.needs, kind))
    return tuple(rules)


def held_to(engine: type[Engine], rules: Sequence[Listed]) -> type[Engine]:
    """The same engine, with the rules in its profile, where every checker of it finds them."""
    if not rules or misplaced_profile(engine):  # `Target` names that fault.
        return engine
    profile = with_rules(engine.profile, rules)
    return type(engine.__name__, (engine,), {"profile": profile, "__module__": engine.__module__})


def with_rules(profile: Profile, rules: Sequence[Listed]) -> Profile:
    declared = {each.name: getattr(profile, each.name) for each in fields(Profile)}
    return ProjectProfile(**declared, rules=tuple(rules))


def _problems(kind: type[Rule], taken: set[str]) -> Iterator[str]:
    id = getattr(kind, "id", None)
    if not (isinstance(id, str) and re.fullmatch(r"[a-z][a-z0-9-]{0,63}", id)):
        yield f"its id must be up to 64 lower-case letters, digits and hyphens, not {id!r}"
    if id in taken:
        yield f"the id {id!r} is taken"
    if kind.needs is not None and kind.needs not in list(Feature):
        yield unknown("feature", kind.needs, Feature)
    strains = kind.strains if isinstance(kind.strains, Sequence) else [None]
    for shape in strains:
        if not isinstance(shape, Shape):
            yield "its strains must be a list of stepcheck.Shape"
        elif strangers := (shape.on | shape.off) - set(Feature):
            yield unknown("feature", min(strangers), Feature)
    for name in dir(kind):
        if name.startswith("on_") and name not in _HOOKS:
            yield unknown("hook", name, _HOOKS)
