"""One engine with settings of its own, among several that are given the same scenario."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import asdict, evolve, fields_dict, frozen

from stepcheck.engines.target import REQUEST_SWITCHES, Target
from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming
from stepcheck.scenarios import scenario_file
from stepcheck_spec.errors import unknown
from stepcheck_spec.profile import Feature
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Violation, count
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_SETTING = r"[\w.-]+=[^,]*"
_WITH_SETTINGS = re.compile(rf"(.+?)@({_SETTING}(?:,{_SETTING})*)", re.DOTALL)
_FIELDS = fields_dict(Config).keys() - {"options"}


@frozen
class Override:
    """`NAME` or `NAME@key=value,...`, where a key is a config field, an option, or `python`."""

    label: str
    target: Target
    fields: Mapping[str, Any]
    options: Mapping[str, Any]
    python: str | None

    @classmethod
    def named(cls, label: str, start: Path, python: str | None = None) -> "Override":
        name, settings = _split(label)
        python = settings.pop("python", python)
        target = Target.named(name, start, python)
        fields, options, declared = {}, {}, target.profile.options
        for key, text in settings.items():
            if key in _FIELDS:
                fields[key] = _value(text)
            elif (option := key.removeprefix("options.")) in declared:
                options[option] = _value(text)
            else:
                raise InputError(f"{label}: {unknown('setting', key, [*_FIELDS, *declared])}")
        return cls(label, target, fields, options, python)

    def applied_to(self, config: Mapping[str, Any]) -> Config:
        """The config that has these fields, but for its own settings."""
        options = {**config.get("options", {}), **self.options}
        with blaming(self.label):
            return scenario_file.config_from_json({**config, **self.fields, "options": options})

    def configure(self, scenario: Scenario) -> Scenario:
        """With its settings. With fewer ranks, requests wrap around."""
        config = self.applied_to(asdict(scenario.config))
        requests = [evolve(each, rank=each.rank % config.ranks) for each in scenario.requests]
        return evolve(scenario, config=config, requests=requests)

    def check_start(self, broken: Violation | None) -> None:
        """An engine need not accept a value that its profile does not list."""
        declared = self.target.profile.options
        untried = any(value not in declared[key] for key, value in self.options.items())
        if untried and broken and broken.message.startswith("__init__() raised"):
            raise InputError(f"{self.label} refuses its settings: {broken.message}")

    def fit(self, scenario: Scenario) -> tuple[Scenario, list[str]]:
        """The nearest scenario that the engine can take, and what had to be changed for that."""
        if not self.target.objection(scenario):
            return scenario, []
        lacking = self.target.lacks(scenario)
        off = dict(switch for feature, switch in REQUEST_SWITCHES.items() if feature in lacking)
        requests = [evolve(request, **off) for request in scenario.requests]
        resets = () if Feature.CACHE_RESET in lacking else scenario.cache_resets
        fitted = self.target.adapt(evolve(scenario, requests=requests, cache_resets=resets))
        return fitted, list(_changes(scenario, fitted))


def _split(label: str) -> tuple[str, dict[str, str]]:
    if not (match := _WITH_SETTINGS.fullmatch(label)):
        if "@" in label and ":" not in label:
            raise InputError(f"{label}: settings are written NAME@key=value,key=value")
        return label, {}
    return match[1], dict(pair.split("=", 1) for pair in match[2].split(","))


def _value(text: str) -> Any:
    """JSON, or else a string."""
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return text


def config_changes(before: Config, after: Config) -> Iterator[str]:
    return _differences(_settings(before), _settings(after))


def _changes(before: Scenario, after: Scenario) -> Iterator[str]:
    yield from config_changes(before.config, after.config)
    kept = {request.id: request for request in after.requests}
    for request in before.requests:
        if request.id not in kept:
            yield f"request {request.id}: dropped"
        elif request != kept[request.id]:
            changes = _differences(_summary(request), _summary(kept[request.id]))
            yield f"request {request.id}: {', '.join(changes)}"
    if before.cache_resets != after.cache_resets:
        yield f"{count(len(before.cache_resets), 'cache reset')} dropped"


def _settings(config: Config) -> dict[str, Any]:
    settings = {key: value for key, value in asdict(config).items() if key in _FIELDS}
    return settings | {f"option {key}": value for key, value in config.options.items()}


def _summary(request: ScriptedRequest) -> dict[str, Any]:
    return asdict(request, recurse=False) | {"prompt": len(request.prompt)}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**old, **new}:
        was, now = (json.dumps(each[key]) if key in each else "unset" for each in (old, new))
        if was != now:
            yield f"{key} from {was} to {now}"
