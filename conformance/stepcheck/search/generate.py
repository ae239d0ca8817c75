"""Draws a scenario: features first, then a config, then requests that suit the fitted config.

Each scenario uses its own subset of the features (swarm testing), since a feature that is always on
hides the bugs that need it off.
"""

from typing import Any

from attrs import evolve

from stepcheck.search.dice import Dice
from stepcheck.search.requests import Author
from stepcheck.search.shapes import Load, Room, Shape
from stepcheck.subject import CONFIG_SWITCHES, Subject
from stepcheck_spec.profile import Feature
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario

ANY = Shape()

_LOADS = (
    *[Load.TINY] * 66,
    *[Load.DUEL] * 42,
    *[Load.MICE] * 42,
    *[Load.SMALL] * 32,
    *[Load.PATIENT] * 6,
    *[Load.STREAM] * 4,
    *[Load.WIDE] * 4,
    *[Load.DEEP] * 3,
    Load.LONG,
)
"""The large ones are rare by count, and still take about half of the time."""

_CONTENDED = (Load.DUEL, Load.MICE)
_FEW = (Load.TINY, *_CONTENDED)
_AMPLE = {Load.PATIENT: 0.9, Load.WIDE: 0.6, Load.MICE: 0.1}
"""How often a limit is no obstacle, where a load needs other odds than the usual ones."""
_CROWDED = (Load.WIDE, Load.LONG)
_USUAL = (Feature.CHUNKED_PREFILL, Feature.PREFIX_CACHE)
_RELIEVING = (Feature.ABORT, Feature.STOP_TOKEN, Feature.DATA_PARALLEL, Feature.OVERSIZE)
"""These take requests out of a pool, or spread them over several."""
_DISRUPTIVE = (Feature.DATA_PARALLEL, Feature.OVERSIZE, Feature.CACHE_RESET, Feature.NAMESPACE)


def generate(subject: Subject, dice: Dice, shape: Shape = ANY) -> Scenario:
    load = shape.load or dice.pick(_LOADS)
    if load in _CONTENDED:
        shape = evolve(shape, seats=shape.seats or Room.AMPLE, pool=shape.pool or Room.TIGHT)
    features = _features(subject, dice, shape, load)
    config = subject.fit(_config(subject, dice, shape, load, features))
    author = Author(subject, dice, config, features)
    requests = author.requests(load)
    horizon = max((request.arrives for request in requests), default=0) + 8
    resets = dice.between(1, 2 + horizon // 32) if Feature.CACHE_RESET in features else 0
    return Scenario(config, requests, sorted({dice.between(1, horizon) for _ in range(resets)}))


def regenerate(subject: Subject, dice: Dice, model: Scenario) -> Scenario:
    """New sizes and requests, under the switches and options of a scenario that proved fruitful."""
    on = subject.features_of(Scenario(model.config, ()))
    off = CONFIG_SWITCHES.keys() - on
    load = dice.pick((Load.TINY, Load.DUEL, Load.MICE, Load.MICE, Load.SMALL))
    shape = Shape(load=load, on=sorted(on), off=sorted(off), options=model.config.options)
    return generate(subject, dice, shape)


def _features(subject: Subject, dice: Dice, shape: Shape, load: Load) -> set[Feature]:
    density = dice.pick((0.25, 0.5, 0.75))
    return {
        feature
        for feature in Feature
        if subject.has(feature)
        and feature not in shape.off
        and (feature in shape.on or dice.chance(_likelihood(feature, density, load)))
    }


def _likelihood(feature: Feature, density: float, load: Load) -> float:
    if load in _CONTENDED and feature in _RELIEVING:
        return density / 3
    if load in _CONTENDED and feature in (*_USUAL, Feature.PRIORITY):
        return 0.75
    if feature in _USUAL:
        return density + 0.15
    return density / 2 if feature in _DISRUPTIVE else density


def _config(
    subject: Subject, dice: Dice, shape: Shape, load: Load, features: set[Feature]
) -> Config:
    chunked = Feature.CHUNKED_PREFILL in features
    size = _block_size(dice, load)
    longest = _longest_request(dice, load, size, subject.profile.patience)
    crowd = dice.between(12, 80) if load is Load.WIDE else 3 if load in _FEW else 6

    def is_ample(room: Room | None, usually: float) -> bool:
        return dice.chance(_AMPLE.get(load, usually)) if room is None else room is Room.AMPLE

    blocks = -(-longest // size)
    if is_ample(shape.pool, 0.2):
        blocks = (blocks + 2) * dice.between(crowd, 2 * crowd + 2)
    else:
        blocks += _spare_blocks(dice, load, blocks * crowd)

    beyond = 2 * size if load in _CROWDED or load is Load.DEEP else longest
    model_len = dice.pick((longest, longest, blocks * size, blocks * size + dice.between(1, 4)))
    model_len = min(model_len, longest + beyond)

    if is_ample(shape.seats, 0.5):
        seats = crowd + dice.between(0, crowd)
    else:
        seats = dice.between(crowd // 2 if load in _CROWDED else 1, crowd)

    if is_ample(shape.budget, 0.3):
        budget = max(model_len, longest * dice.between(1, crowd))
    elif chunked:
        budget = _chunk(dice, load, longest, seats)
    else:
        budget = dice.between(max(2, longest // 2), longest + 2)
    return Config(
        max_batch_tokens=budget,
        max_batch_requests=seats,
        block_size=size,
        num_blocks=blocks,
        max_model_len=model_len,
        chunked_prefill=chunked,
        prefix_cache=Feature.PREFIX_CACHE in features,
        priority=Feature.PRIORITY in features,
        overlap=dice.pick((1, 1, 1, 2, 3)) if Feature.OVERLAP in features else 0,
        draft_tokens=dice.pick((1, 1, 2, 2, 3, 5)) if Feature.DRAFTS in features else 0,
        ranks=dice.pick((2, 2, 2, 3, 4)) if Feature.DATA_PARALLEL in features else 1,
        options=_options(subject, dice) if shape.options is None else shape.options,
    )


def _spare_blocks(dice: Dice, load: Load, demand: int) -> int:
    """What a tight pool has beyond the longest request."""
    if load in _CROWDED:
        return dice.between(demand // 4, demand // 2)
    if load in _CONTENDED:
        return dice.pick((0, 0, 0, 1, 2))
    return dice.between(1, demand // 2) if dice.chance(0.4) else 0


def _chunk(dice: Dice, load: Load, longest: int, seats: int) -> int:
    """A budget that splits prompts, though not into so many steps that the run gets slow."""
    if load is Load.MICE:
        return dice.between(2, 2 + longest // 2)
    least = seats if load in _CROWDED else 1 + longest // 24
    return (dice.smallish if dice.chance(0.5) else dice.between)(least, longest + seats)


def _block_size(dice: Dice, load: Load) -> int:
    if load in _FEW:
        return dice.pick((1, 1, 2, 2, 2, 3, 4))
    return dice.pick((1, 4, 16, 16, 32) if load is Load.DEEP else (1, 2, 2, 3, 4, 4, 5, 8, 16))


def _longest_request(dice: Dice, load: Load, size: int, patience: int) -> int:
    match load:
        case Load.TINY:
            longest = size * dice.between(2, max(4, 10 // size))
        case Load.MICE:
            longest = size * dice.between(max(3, 8 // size), max(5, 18 // size))
        case Load.DUEL:
            longest = size * dice.between(max(3, 5 // size), max(5, 12 // size))
        case Load.PATIENT:
            longest = dice.between(patience + 8, 4 * patience + 16)
        case Load.DEEP:
            longest = dice.pick((300, 300, 600, 1100))
        case Load.WIDE | Load.LONG:
            longest = max(size + 1, dice.between(4, 14))
        case _:
            longest = size * dice.between(max(2, 6 // size), max(4, 28 // size))
    return max(2, longest - dice.pick((0, 0, 0, dice.below(size))))


def _options(subject: Subject, dice: Dice) -> dict[str, Any]:
    options = subject.profile.options
    density = dice.pick((0.3, 0.6, 1.0)) if options else 0
    return {name: dice.pick(values) for name, values in options.items() if dice.chance(density)}
