"""How two scenarios or configs differ, in words: for telling a user what `fit` has changed."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from attrs import asdict, fields

from stepcheck.scenarios.edits import actions_of
from stepcheck_spec.plain import without_defaults
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

RANGED = [each.name for each in fields(Config) if each.type in (int, bool)]
"""The fields of a config that have a least and a most."""


def measures(config: Config) -> dict[str, int]:
    """A config as numbers that have a least and a most. An option's value counts as one."""
    sizes = {name: int(getattr(config, name)) for name in RANGED}
    options = {f"{name}={value!r}": 1 for name, value in config.options.items()}
    return sizes | options | {"stop_tokens": len(config.stop_tokens), "caches": len(config.caches)}


def config_changes(before: Config, after: Config) -> Iterator[str]:
    return _differences(_settings(before), _settings(after))


def scenario_changes(before: Scenario, after: Scenario) -> Iterator[str]:
    yield from config_changes(before.config, after.config)
    kept = {request.id: request for request in after.requests}
    for request in before.requests:
        if request.id not in kept:
            yield f"request {request.id}: dropped"
        elif request != kept[request.id]:
            changes = _differences(_summary(request), _summary(kept[request.id]))
            yield f"request {request.id}: {', '.join(changes)}"
    for kind, entries in actions_of(before).items():
        if entries != (left := actions_of(after)[kind]):
            yield f"{kind}: {'changed' if left else 'dropped'}"


def _settings(config: Config) -> dict[str, Any]:
    settings = asdict(config) | {"caches": without_defaults(config.caches)}
    options = settings.pop("options")
    return settings | {f"option {key}": value for key, value in options.items()}


def _summary(request: ScriptedRequest) -> dict[str, Any]:
    return asdict(request) | {"prompt": len(request.prompt)}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**old, **new}:
        was, now = (_spelled(side, key) for side in (old, new))
        if was != now:
            yield f"{key} from {was} to {now}"


def _spelled(values: Mapping[str, Any], key: str) -> str:
    return json.dumps(values[key], default=repr) if key in values else "unset"
