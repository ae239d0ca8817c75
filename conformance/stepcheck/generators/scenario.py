"""Draws a scenario: a load and some features first, then a config, then requests that suit it.

Each scenario uses its own subset of the features (swarm testing), since a feature that is always on
hides the bugs that need it off. The config passes through the engine's `fit` before any request is
drawn, so that lengths lie on the boundaries that the engine really has.
"""

from collections.abc import Collection

from stepcheck.engines.target import Target
from stepcheck.features.catalogue import SPECIALISED, SUPPORT, mended
from stepcheck.generators.config import draw_config
from stepcheck.generators.outsized import within_means
from stepcheck.generators.requests import draw_requests, stage_for
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in
from stepcheck.scenarios.hooks import Fields
from stepcheck.scenarios.load import Load
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.fields import switches
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario

ANY = Shape()

_ODDS_OF_A_LARGE_LOAD = 0.06
_NEARLY_ALWAYS = 0.9
_DENSITIES = (0.1, 0.25, 0.5, 0.75)
"""About which share of the features a scenario uses."""
_LOADS_TO_REDRAW_WITH = (*loads.SMALL, loads.LARGE_AND_SMALL)


def generate(target: Target, choices: Choices, shape: Shape = ANY) -> Scenario:
    load = shape.load or _any_load(choices)
    features = _features(target, choices, shape, load)
    config, meant = draw_config(target, choices, shape, load, features)
    stage = within_means(stage_for(target, choices, config, features), meant)
    requests = draw_requests(stage, load)
    actions: Fields = {}
    for feature in stage.features if requests else ():
        actions |= SUPPORT[feature].draw_actions(stage, requests)
    return mended(Scenario(config, requests, **actions), Feature.OVERSIZE in stage.features)


def regenerate(target: Target, choices: Choices, parent: Scenario) -> Scenario:
    """New sizes and requests, under the switches and options of a scenario that proved fruitful."""
    on = features_in(parent.config) | (features_in(parent) & SPECIALISED)
    shape = Shape(
        load=choices.pick(_LOADS_TO_REDRAW_WITH),
        on=on,
        off={*SPECIALISED, *(switch.feature for switch in switches(Config))} - on,
        config={"options": parent.config.options},
    )
    return generate(target, choices, shape)


def _any_load(choices: Choices) -> Load:
    return choices.pick(loads.LARGE if choices.chance(_ODDS_OF_A_LARGE_LOAD) else loads.SMALL)


def _features(target: Target, choices: Choices, shape: Shape, load: Load) -> Collection[Feature]:
    density = choices.pick(_DENSITIES)

    def is_used(feature: Feature) -> bool:
        odds = load.feature_odds.get(feature, SUPPORT[feature].odds(density))
        if SUPPORT[feature].is_the_point_of(target.profile):
            odds = _NEARLY_ALWAYS
        return feature in shape.on or choices.chance(odds)

    possible = [feature for feature in Feature if target.has(feature) and feature not in shape.off]
    return [feature for feature in possible if is_used(feature)]
