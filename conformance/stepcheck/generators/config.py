"""Draws a config in which the limits bind.

Independent random limits make dull configs, in which one is so small that the others never matter.
So everything is derived from two numbers that the load gives: the size of the longest request, and
the *crowd* of requests that is meant to run together. Each of the pool, the seats and the budget is
then either ample for that crowd, or tight.
"""

from collections.abc import Collection
from functools import partial

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.features.catalogue import SUPPORT
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import Fields
from stepcheck.scenarios.load import Load
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.engine import Engine
from stepcheck_spec.records import Config, Feature

_SMALLEST_REQUEST = 2
_LOOKAHEAD_BLOCKS = 2
"""An ample pool has these for each request, for its drafts and its rows in flight."""
_MOST_SPARE_SEATS = 6
_MOST_PAST_THE_POOL = 4
"""How far `max_model_len` may exceed the pool, so that the pool is what a request runs into."""
_OPTION_DENSITIES = (0.3, 0.7, 1.0)
_TOLERABLE_RESERVE = 1 / 3
"""The share of the longest request that an engine may keep to itself before we ask for more."""


def draw_config(
    target: Target, choices: Choices, shape: Shape, load: Load, features: Collection[Feature]
) -> tuple[Config, int]:
    """A config that has passed through `fit`, and the size of request that it was meant for."""
    settings: Fields = {}
    for feature in features:
        settings |= SUPPORT[feature].draw_config(choices)
    if "options" not in shape.config:
        wanted_options = {name: choices.pick(values) for name, values in shape.options.items()}
        settings["options"] = _options(target, choices) | wanted_options
    settings |= shape.config
    draw = partial(_with_limits, settings, target, choices, shape, load)
    wanted = draw(settings.get("block_size") or choices.pick(load.block_sizes))
    insisted = target.fit(wanted).block_size
    if insisted != wanted.block_size and load.grows_with_the_block:
        wanted = draw(insisted)
    for feature in features:
        wanted = SUPPORT[feature].draw_beside_limits(choices, wanted)
    wanted = evolve(wanted, **shape.config) if shape.config else wanted
    return _make_up_for_a_reserve(target, wanted, shape), wanted.max_model_len


def _with_limits(
    settings: Fields, target: Target, choices: Choices, shape: Shape, load: Load, block_size: int
) -> Config:
    """Draws each limit that `settings` leaves open, to suit those that it does not."""

    def is_ample(room: Room | None, odds: float) -> bool:
        return choices.chance(odds) if room is None else room is Room.AMPLE

    longest = settings.get("max_model_len") or _longest(target, choices, load, block_size)
    if "num_blocks" in settings:
        longest = min(longest, settings["num_blocks"] * block_size)
    crowd = choices.pick(load.crowds)

    blocks = -(-longest // block_size)
    if is_ample(shape.pool, load.ample.pool):
        blocks = (blocks + _LOOKAHEAD_BLOCKS) * choices.between(crowd, 2 * crowd + 2)
    else:
        blocks += load.spare_blocks(choices, blocks * crowd)

    pool = settings.get("num_blocks", blocks) * block_size
    past_the_pool = pool + choices.between(1, _MOST_PAST_THE_POOL)
    model_len = choices.pick((longest, longest, pool, past_the_pool))
    model_len = min(model_len, longest + load.headroom(longest, block_size))

    if is_ample(shape.seats, load.ample.seats):
        seats = crowd + choices.between(0, min(crowd, _MOST_SPARE_SEATS))
    else:
        seats = load.tight_seats(choices, crowd)

    if is_ample(shape.budget, load.ample.budget):
        budget = max(model_len, longest * choices.between(1, crowd))
    elif settings.get("chunked_prefill"):
        budget = load.chunk(choices, longest, seats)
    else:  # Some prompts fit the budget, and some just miss it.
        budget = choices.between(max(_SMALLEST_REQUEST, longest // 3), longest + 2)

    limits: Fields = {
        "max_batch_tokens": budget,
        "max_batch_requests": seats,
        "block_size": block_size,
        "num_blocks": blocks,
        "max_model_len": model_len,
    }
    return Config(**(limits | settings))


def _longest(target: Target, choices: Choices, load: Load, block_size: int) -> int:
    """Mostly a whole number of blocks, and otherwise a little less."""
    longest = load.longest(choices, block_size, target.profile.patience)
    shortfall = choices.pick((0, 0, 0, choices.below(block_size)))
    return max(_SMALLEST_REQUEST, longest - shortfall)


def _make_up_for_a_reserve(target: Target, wanted: Config, shape: Shape) -> Config:
    """Fit a config. If the engine then keeps much of it to itself, ask for that much more."""
    config, meant = target.fit(wanted), Engine.largest_request(wanted)
    reserve = meant - target.largest_request(config)
    if reserve <= _TOLERABLE_RESERVE * meant:
        return config
    larger = {
        "max_batch_tokens": config.max_batch_tokens + (0 if config.chunked_prefill else reserve),
        "num_blocks": config.num_blocks - (-reserve // config.block_size),
        "max_model_len": config.max_model_len + reserve,
    }
    changes: Fields = {name: value for name, value in larger.items() if name not in shape.config}
    return target.fit(evolve(config, **changes))


def _options(target: Target, choices: Choices) -> Fields:
    """Some of the engine's own options. One that is left out has the engine's default."""
    options = target.profile.options
    density = choices.pick(_OPTION_DENSITIES) if options else 0
    return {
        name: choices.pick(values) for name, values in options.items() if choices.chance(density)
    }
