"""Draws scenarios that keep a promise: only these features, always those, and this config.

A `Shape` only leans on the generator. A feature that it turns on may still touch no request, and
the engine's `fit` may change what it asks for. That suits a search, but a user's property may rely
on what it asked for. Throwing the misses away would trip Hypothesis's check on filtering, and would
bar the way to the plainest scenarios, which are nearly all misses. So a miss is mended:

- If the fitted config will not do, the requests are drawn again under one that will. That is looked
  for among a fixed list of seeds, so whether there is one never depends on luck.
- If a feature has touched no request, it is drawn again for the last request until it does.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from attrs import asdict, evolve, field, fields_dict, frozen

from stepcheck.engines.target import Target
from stepcheck.features.catalogue import SUPPORT
from stepcheck.files.errors import InputError
from stepcheck.generators.requests import renamed, stage_for
from stepcheck.generators.scenario import generate
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in, with_request
from stepcheck.scenarios.hooks import Sketch
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.errors import unknown
from stepcheck_spec.fields import switches
from stepcheck_spec.records import Config, Feature, Scalar
from stepcheck_spec.scenario import Scenario

_ODDS_OF_A_LONG_RUN = 0.06
"""Only a long run can outlast `patience`. It shrinks badly, so a short one should fail first."""
_SEEDS = 200
"""How many configs, or draws of one feature, are tried before giving up."""
_ODDS_OF_KEEPING_A_REQUEST = 0.98
_PLAIN_CONFIG = Config(1, 1, 1, 1, 1)


@frozen
class Narrowing:
    """What every scenario must be like. Raises `InputError` if that makes no sense."""

    target: Target
    allowed: frozenset[str]
    always: frozenset[str]
    pinned: Mapping[str, Any]
    """Values for some fields of the config."""
    refusals: dict[str, str] = field(factory=dict)
    """Why some pinned values were refused. Hypothesis asks again and again while it shrinks."""

    def __attrs_post_init__(self) -> None:
        for problem in (*self._feature_problems(), *self._pin_problems()):
            raise InputError(problem)

    def draw(self, choices: Choices) -> Scenario | None:
        """None in the rare case that a feature could not be brought into the scenario."""
        scenario = self._generate(choices, self.pinned)
        if self._objection(scenario):
            config = self.suitable_config(first_seed=choices.below(_SEEDS))
            scenario = self._generate(choices, asdict(config, recurse=False))
        scenario = _thinned(scenario, choices)
        for feature in Feature:
            if feature in self.always:
                scenario = self._using(feature, scenario)
        return scenario if self.always <= self.target.features_of(scenario) else None

    def suitable_config(self, first_seed: int = 0) -> Config:
        """Raises `InputError` if the engine's `fit` lets none through."""
        pins = repr(self.pinned)
        if pins not in self.refusals:
            objections = []
            for seed in (*range(first_seed, _SEEDS), *range(first_seed)):
                scenario = self._generate(Choices(seed), self.pinned)
                if (objection := self._objection(scenario)) is None:
                    return scenario.config
                objections.append(objection)
            self.refusals[pins] = max(objections, key=objections.count)
        name, commonest = self.target.name, self.refusals[pins]
        raise InputError(f"{name} took none of {_SEEDS} such configs: {commonest}")

    def _generate(self, choices: Choices, config: Mapping[str, Any]) -> Scenario:
        load = choices.pick(loads.SMALL)
        if choices.chance(_ODDS_OF_A_LONG_RUN):
            load = loads.PATIENT
        shape = Shape(on=self.always, off=set(Feature) - self.allowed, config=config, load=load)
        return generate(self.target, choices, shape)

    def _objection(self, scenario: Scenario) -> str | None:
        """What is wrong with a scenario's config, now that it has been through `fit`."""
        config = scenario.config
        fitted = _flat(asdict(config, recurse=False))
        for name, value in _flat(self.pinned).items():
            if name not in fitted:
                return f"its fit() drops {name}"
            if fitted[name] != value:
                return f"its fit() changes {name} from {value!r} to {fitted[name]!r}"
        used = features_in(config)
        for feature in (switch.feature for switch in switches(Config)):
            if feature in self.always and feature not in used:
                return f"its fit() turns off {feature}, which is in `always`"
            if feature in used and self.target.has(feature) and feature not in self.allowed:
                return f"its fit() turns on {feature}, which is not in `features`"
        return None if scenario.requests else "not even one token and its answer fit"

    def _using(self, feature: Feature, scenario: Scenario) -> Scenario:
        """The scenario, with the feature in it. Fixed seeds let Hypothesis replay it."""
        for seed in range(_SEEDS):
            if feature in self.target.features_of(scenario):
                break
            scenario = self._redrawn(feature, scenario, Choices(seed))
        return scenario

    def _redrawn(self, feature: Feature, scenario: Scenario, choices: Choices) -> Scenario:
        used = {feature, *features_in(scenario)}
        stage = stage_for(self.target, choices, scenario.config, used)
        index, last = len(scenario.requests) - 1, scenario.requests[-1]
        if feature is Feature.OVERSIZE:  # It has no field to draw.
            return with_request(scenario, index, max_tokens=stage.largest + 1 - len(last.prompt))
        if drawer := SUPPORT[feature].request_drawer(stage):
            fields = asdict(last, recurse=False)
            sketch = Sketch(index, last.arrives, last.prompt, last.max_tokens, None, fields)
            drawn = drawer(sketch)  # It may write into the prompt, as an item does.
            scenario = with_request(scenario, index, prompt=sketch.prompt, **drawn)
        return evolve(scenario, **SUPPORT[feature].draw_actions(stage, scenario.requests))

    def _feature_problems(self) -> Iterator[str]:
        for feature in sorted(self.allowed | self.always, key=str):
            if feature not in list(Feature):
                yield unknown("feature", feature, Feature)
            elif not self.target.has(feature):
                yield f"{self.target.name} does not declare the feature {feature}"
            elif feature not in self.allowed:
                yield f"{feature} is in `always`, so it must be in `features` too"

    def _pin_problems(self) -> Iterator[str]:
        if problems := [*naming_problems(self.target, self.pinned)]:
            yield from problems
            return
        for name, value in self.pinned.items():
            yield from _value_problems(name, value)
        for switch in switches(Config):
            name, feature = switch.name, switch.feature
            if name not in self.pinned:
                continue
            pin, is_on = f"config has {name}={self.pinned[name]!r}", switch.is_on(self.pinned[name])
            if not is_on and feature in self.always:
                yield f"{pin}, but {feature} is in `always`"
            elif is_on and self.target.has(feature) and feature not in self.allowed:
                yield f"{pin}, but {feature} is not in `features`"
            elif is_on and not self.target.has(feature):
                yield f"{pin}, but {self.target.name} does not declare the feature {feature}"


def _thinned(scenario: Scenario, choices: Choices) -> Scenario:
    """Nearly always the same scenario. It is here for the shrinker, which answers no if it can.

    A request's prompt, arrival and lengths depend on those before it, so deleting the choices that
    made one changes the rest. Saying no here removes it and leaves the rest as they are.
    """
    kept = [request for request in scenario.requests if choices.chance(_ODDS_OF_KEEPING_A_REQUEST)]
    return evolve(scenario, requests=renamed(kept or scenario.requests[:1]))


def naming_problems(target: Target, pinned: Mapping[str, Any]) -> Iterator[str]:
    """The fields and options that do not exist. Their values may still be strategies."""
    for name in pinned:
        if name not in fields_dict(Config):
            yield unknown("config field", name, fields_dict(Config))
    options = pinned.get("options", {})
    for name in options if isinstance(options, Mapping) else ():
        if name not in target.profile.options:
            yield unknown("option", name, target.profile.options)


def _value_problems(name: str, value: Any) -> Iterator[str]:
    if name == "options":
        if not isinstance(value, Mapping) or not all(isinstance(v, Scalar) for v in value.values()):
            yield f"config: options must map names to JSON scalars, and is {value!r}"
        return
    kind = fields_dict(Config)[name].type
    if kind in (int, bool) and type(value) is not kind:
        yield f"config: {name} must be of type {kind.__name__}, and is {value!r}"
        return
    try:
        evolve(_PLAIN_CONFIG, **{name: value})
    except (TypeError, ValueError) as error:
        yield f"config: {error}"


def _flat(config: Mapping[str, Any]) -> dict[str, Any]:
    """With each option beside the fields, since `fit` may add options that are not pinned."""
    fields = {name: value for name, value in config.items() if name != "options"}
    return fields | {f"option {key}": value for key, value in config.get("options", {}).items()}
