"""One engine with settings of its own, among several that are given the same scenario."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from attrs import evolve, fields_dict, frozen

from stepcheck.engines.identity import file_name, folder_name
from stepcheck.engines.secrets import masked
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.differences import scenario_changes
from stepcheck.scenarios.edits import without
from stepcheck_spec.errors import unknown
from stepcheck_spec.plain import without_defaults
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario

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
    folder_names: Sequence[str]
    """What the folder of its baselines may be called. A new one gets the first."""

    @classmethod
    def named(cls, label: str, start: Path, python: str | None = None) -> "Override":
        name, settings = _split(label)
        typed, suffix = label, label.removeprefix(name)
        label = masked(name) + suffix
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
        names = [file_name(folder_name(name) + suffix), file_name(typed)]
        return cls(label, target, fields, options, python, names)

    def applied_to(self, config: Mapping[str, Any]) -> Config:
        """The config that has these fields, but for its own settings."""
        options = {**config.get("options", {}), **self.options}
        with blaming(self.label):
            return scenario_file.config_from_json({**config, **self.fields, "options": options})

    def configure(self, scenario: Scenario) -> Scenario:
        """With its settings. With fewer ranks, requests wrap around."""
        config = self.applied_to(without_defaults(scenario.config))
        requests = [evolve(each, rank=each.rank % config.ranks) for each in scenario.requests]
        return evolve(scenario, config=config, requests=requests)

    def check_start(self, broken: Violation | None) -> None:
        """An engine need not accept a value that its profile does not list."""
        declared = self.target.profile.options
        untried = any(value not in declared[key] for key, value in self.options.items())
        if untried and broken and (broken.call, broken.clause) == ("__init__", "raises"):
            raise InputError(f"{self.label} refuses its settings: {broken.message}")

    def fit(self, scenario: Scenario) -> tuple[Scenario, list[str]]:
        """The nearest scenario that the engine can take, and what had to be changed for that."""
        if not self.target.objection(scenario):
            return scenario, []
        fitted = self.target.adapt(without(scenario, *self.target.lacks(scenario)))
        return fitted, list(scenario_changes(scenario, fitted))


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
