"""Draws a scenario: features first, then a config, then requests that suit the fitted config.

Each scenario uses its own subset of the features (swarm testing), since a feature that is always on
hides the bugs that need it off.
"""

from functools import partial
from typing import Any

from attrs import evolve

from stepcheck.engines.target import CONFIG_SWITCHES, Target
from stepcheck.generators.requests import Author
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import LARGE, SMALL, Load, Room, Shape
from stepcheck_spec.engine import Engine
from stepcheck_spec.profile import Feature
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

ANY = Shape()

_CONTENDED = (Load.DUEL, Load.MICE)
_FEW = (Load.TINY, Load.ECHO, *_CONTENDED)
_AMPLE = {
    Load.PATIENT: (0.7, 0.9, 0.9),
    Load.WIDE: (0.5, 0.8, 0.75),
    Load.HERD: (0.0, 1.0, 0.8),
    Load.LONG: (0.2, 0.2, 0.3),
    Load.DUEL: (0.0, 0.8, 0.3),
    Load.MICE: (0.0, 0.9, 0.1),
    Load.ECHO: (0.6, 0.5, 0.3),
}
"""How often the pool, the seats and the budget are no obstacle, where a load has its own odds."""
_WIDTHS = {Load.WIDE: (12, 20, 36, 36, 70, 70, 135, 270), Load.HERD: (6, 12, 20, 20, 36, 70)}
_CROWDED = (Load.WIDE, Load.HERD, Load.LONG)
_USUAL = (Feature.CHUNKED_PREFILL, Feature.PREFIX_CACHE)
_DISRUPTIVE = (Feature.DATA_PARALLEL, Feature.OVERSIZE, Feature.CACHE_RESET, Feature.NAMESPACE)

_CONTENTION = dict.fromkeys((*_USUAL, Feature.PRIORITY), 0.75) | dict.fromkeys(
    (Feature.ABORT, Feature.STOP_TOKEN, Feature.DATA_PARALLEL, Feature.OVERSIZE), 0.15
)
_ODDS: dict[Load, dict[Feature, float]] = {
    Load.TINY: {Feature.OVERSIZE: 0.4, Feature.CHUNKED_PREFILL: 0.5, Feature.DATA_PARALLEL: 0.3},
    Load.DUEL: _CONTENTION,
    Load.MICE: _CONTENTION,
    Load.ECHO: {
        Feature.PREFIX_CACHE: 0.95,
        Feature.CACHE_RESET: 0.4,
        Feature.NAMESPACE: 0.3,
        Feature.DRAFTS: 0.25,
        Feature.ABORT: 0.3,
        Feature.DATA_PARALLEL: 0.15,
    },
    Load.DEEP: {Feature.DATA_PARALLEL: 0.4},
    Load.WIDE: {Feature.DATA_PARALLEL: 0.15},
    Load.HERD: {Feature.PREFIX_CACHE: 1.0, Feature.NAMESPACE: 0.1, Feature.DATA_PARALLEL: 0.05},
    Load.LONG: {Feature.DATA_PARALLEL: 0.15},
    Load.STREAM: {Feature.DATA_PARALLEL: 0.15, Feature.PRIORITY: 0.25},
    Load.PATIENT: {Feature.STOP_TOKEN: 0.1, Feature.DRAFTS: 0.15, Feature.DATA_PARALLEL: 0.5},
}
"""A load wants the features that feed its kind of strain, and seldom those that relieve it."""


def generate(target: Target, choices: Choices, shape: Shape = ANY) -> Scenario:
    load = shape.load or choices.pick(LARGE if choices.chance(0.06) else SMALL)
    if load in _CONTENDED:
        shape = evolve(shape, pool=shape.pool or Room.TIGHT)
    features = _features(target, choices, shape, load)
    draw = partial(_config, target, choices, shape, load, features)
    wanted = draw(_block_size(choices, load))
    if load not in _CROWDED and (size := target.fit(wanted).block_size) != wanted.block_size:
        wanted = draw(size)  # Or no request would reach the edge of a block.
    config = _make_up_for_a_reserve(target, wanted)
    author = Author(target, choices, config, features)
    requests = author.requests(load)
    resets = _resets(choices, requests) if Feature.CACHE_RESET in features and requests else ()
    return Scenario(config, requests, resets)


def regenerate(target: Target, choices: Choices, model: Scenario) -> Scenario:
    """New sizes and requests, under the switches and options of a scenario that proved fruitful."""
    on = target.features_of(Scenario(model.config, ()))
    off = CONFIG_SWITCHES.keys() - on
    load = choices.pick((*SMALL, Load.MICE))
    shape = Shape(load=load, on=sorted(on), off=sorted(off), options=model.config.options)
    return generate(target, choices, shape)


def _resets(choices: Choices, requests: list[ScriptedRequest]) -> list[int]:
    """At any time, or in the lull before an arrival, which is when most engines agree to one."""
    horizon = requests[-1].arrives + 8
    steps = {
        choices.pick((choices.between(1, horizon), choices.pick(requests).arrives - 1))
        for _ in range(choices.between(1, 2 + horizon // 16))
    }
    return sorted(step for step in steps if step >= 0)


def _features(target: Target, choices: Choices, shape: Shape, load: Load) -> set[Feature]:
    density = choices.pick((0.25, 0.5, 0.75))
    return {
        feature
        for feature in Feature
        if target.has(feature)
        and feature not in shape.off
        and (feature in shape.on or choices.chance(_likelihood(feature, density, load)))
    }


def _likelihood(feature: Feature, density: float, load: Load) -> float:
    if (odds := _ODDS.get(load, {}).get(feature)) is not None:
        return odds
    if feature in _USUAL:
        return density + 0.15
    return density / 2 if feature in _DISRUPTIVE else density


def _config(
    target: Target, choices: Choices, shape: Shape, load: Load, features: set[Feature], size: int
) -> Config:
    chunked = Feature.CHUNKED_PREFILL in features
    longest = _longest_request(choices, load, size, target.profile.patience)
    crowd = choices.pick(_WIDTHS[load]) if load in _WIDTHS else 3 if load in _FEW else 6

    pool_odds, seat_odds, budget_odds = _AMPLE.get(load, (0.2, 0.5, 0.3))

    def is_ample(room: Room | None, usually: float) -> bool:
        return choices.chance(usually) if room is None else room is Room.AMPLE

    blocks = -(-longest // size)
    if is_ample(shape.pool, pool_odds):
        blocks = (blocks + 2) * choices.between(crowd, 2 * crowd + 2)
    else:
        blocks += _spare_blocks(choices, load, blocks * crowd)

    beyond = 2 * size if load in _CROWDED or load is Load.DEEP else longest
    model_len = choices.pick(
        (longest, longest, blocks * size, blocks * size + choices.between(1, 4))
    )
    model_len = min(model_len, longest + beyond)

    if is_ample(shape.seats, seat_odds):
        seats = crowd + choices.between(0, min(crowd, 6))
    else:
        seats = choices.between(crowd // 2 if load in _CROWDED else 1, crowd)

    if is_ample(shape.budget, budget_odds):
        budget = max(model_len, longest * choices.between(1, crowd))
    elif chunked:
        budget = _chunk(choices, load, longest, seats)
    else:
        budget = choices.between(max(2, longest // 3), longest + 2)
    return Config(
        max_batch_tokens=budget,
        max_batch_requests=seats,
        block_size=size,
        num_blocks=blocks,
        max_model_len=model_len,
        chunked_prefill=chunked,
        prefix_cache=Feature.PREFIX_CACHE in features,
        priority=Feature.PRIORITY in features,
        overlap=choices.pick((1, 1, 1, 2, 3)) if Feature.OVERLAP in features else 0,
        draft_tokens=choices.pick((1, 1, 2, 2, 3, 5)) if Feature.DRAFTS in features else 0,
        ranks=choices.pick((2, 2, 2, 3, 4)) if Feature.DATA_PARALLEL in features else 1,
        options=_options(target, choices) if shape.options is None else shape.options,
    )


def _make_up_for_a_reserve(target: Target, wanted: Config) -> Config:
    """Fit a config. If the engine then keeps much of it to itself, ask for that much more."""
    config, meant = target.fit(wanted), Engine.largest_request(wanted)
    reserve = meant - target.largest_request(config)
    if 3 * reserve <= meant:
        return config
    larger = evolve(
        config,
        max_batch_tokens=config.max_batch_tokens + (0 if config.chunked_prefill else reserve),
        num_blocks=config.num_blocks - (-reserve // config.block_size),
        max_model_len=config.max_model_len + reserve,
    )
    return target.fit(larger)


def _spare_blocks(choices: Choices, load: Load, demand: int) -> int:
    """What a tight pool has beyond the longest request."""
    if load in _CROWDED:
        return choices.between(demand // 4, demand // 2)
    if load in _CONTENDED:
        return choices.pick((0, 0, 0, 1, 2))
    return choices.between(1, demand // 2) if choices.chance(0.4) else 0


def _chunk(choices: Choices, load: Load, longest: int, seats: int) -> int:
    """A budget that splits prompts, though not into so many steps that the run gets slow."""
    if load in (Load.MICE, Load.ECHO):
        return choices.between(2, 2 + longest // 2)
    least = seats if load in _CROWDED else 1 + longest // 24
    return (choices.smallish if choices.chance(0.5) else choices.between)(least, longest + seats)


def _block_size(choices: Choices, load: Load) -> int:
    if load in _FEW or load is Load.HERD:
        return choices.pick((1, 1, 2, 2, 2, 3, 4))
    return choices.pick((1, 4, 16, 16, 32) if load is Load.DEEP else (1, 2, 2, 3, 4, 4, 5, 8, 16))


def _longest_request(choices: Choices, load: Load, size: int, patience: int) -> int:
    match load:
        case Load.TINY:
            longest = size * choices.between(2, max(4, 10 // size))
        case Load.MICE:
            longest = size * choices.between(max(3, 8 // size), max(5, 18 // size))
        case Load.ECHO if choices.chance(0.1):
            longest = size * choices.pick((20, 40, 72))
        case Load.DUEL | Load.ECHO | Load.HERD:
            longest = size * choices.between(max(3, 5 // size), max(5, 12 // size))
        case Load.PATIENT:
            longest = (
                patience
                + 16
                + choices.pick((0, patience, patience, choices.between(0, 3 * patience)))
            )
        case Load.DEEP:
            longest = choices.pick((300, 300, 600, 1100))
        case Load.WIDE | Load.LONG:
            longest = max(size + 1, choices.between(4, 14))
        case _:
            longest = size * choices.between(max(2, 6 // size), max(4, 28 // size))
    return max(2, longest - choices.pick((0, 0, 0, choices.below(size))))


def _options(target: Target, choices: Choices) -> dict[str, Any]:
    options = target.profile.options
    density = choices.pick((0.3, 0.7, 1.0)) if options else 0
    return {
        name: choices.pick(values) for name, values in options.items() if choices.chance(density)
    }
