"""Draws a scenario: features first, then a config, then requests that suit the fitted config.

Each scenario uses its own subset of the features (swarm testing), since a feature that is always on
hides the bugs that need it off.
"""

from typing import Any

from stepcheck.search.dice import Dice
from stepcheck.search.requests import Author
from stepcheck.search.shapes import Load, Room, Shape
from stepcheck.subject import Subject
from stepcheck_spec.profile import Feature
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario

ANY = Shape()

_LOADS = (
    *[Load.TINY] * 122,
    *[Load.SMALL] * 60,
    *[Load.PATIENT] * 6,
    *[Load.STREAM] * 4,
    *[Load.WIDE] * 4,
    *[Load.DEEP] * 3,
    Load.LONG,
)
"""The large ones are rare by count, and still take about half of the time."""

_CROWDED = (Load.WIDE, Load.LONG)
_USUAL = (Feature.CHUNKED_PREFILL, Feature.PREFIX_CACHE)
_DISRUPTIVE = (Feature.DATA_PARALLEL, Feature.OVERSIZE, Feature.CACHE_RESET, Feature.NAMESPACE)


def generate(subject: Subject, dice: Dice, shape: Shape = ANY) -> Scenario:
    load = shape.load or dice.pick(_LOADS)
    features = _features(subject, dice, shape)
    config = subject.fit(_config(subject, dice, shape, load, features))
    author = Author(subject, dice, config, features)
    requests = author.requests(load)
    horizon = max((request.arrives for request in requests), default=0) + 8
    resets = dice.between(1, 2 + horizon // 32) if Feature.CACHE_RESET in features else 0
    return Scenario(config, requests, sorted({dice.between(1, horizon) for _ in range(resets)}))


def _features(subject: Subject, dice: Dice, shape: Shape) -> set[Feature]:
    density = dice.pick((0.25, 0.5, 0.75))
    return {
        feature
        for feature in Feature
        if subject.has(feature)
        and feature not in shape.off
        and (feature in shape.on or dice.chance(_likelihood(feature, density)))
    }


def _likelihood(feature: Feature, density: float) -> float:
    if feature in _USUAL:
        return density + 0.15
    return density / 2 if feature in _DISRUPTIVE else density


def _config(
    subject: Subject, dice: Dice, shape: Shape, load: Load, features: set[Feature]
) -> Config:
    chunked = Feature.CHUNKED_PREFILL in features
    size = _block_size(dice, load)
    longest = _longest_request(dice, load, size, subject.profile.patience)
    crowd = {Load.WIDE: dice.between(12, 80), Load.TINY: 3}.get(load, 6)
    roomy = Room.AMPLE if load is Load.PATIENT and dice.chance(0.8) else None

    blocks = -(-longest // size)
    if _is_ample(dice, shape.pool or roomy, 0.6 if load is Load.WIDE else 0.2):
        blocks = (blocks + 2) * dice.between(crowd, 2 * crowd + 2)
    elif load in _CROWDED:
        blocks += dice.between(blocks * crowd // 4, blocks * crowd // 2)
    elif dice.chance(0.4):
        blocks += dice.between(1, blocks * crowd // 2)

    model_len = dice.pick((longest, longest, blocks * size, blocks * size + dice.between(1, 4)))
    model_len = min(
        model_len, longest + 2 * size if load in _CROWDED or load is Load.DEEP else 2 * longest
    )
    seats = dice.between(crowd // 2 if load in _CROWDED else 1, crowd)
    if _is_ample(dice, shape.seats or roomy, 0.5):
        seats = crowd + dice.between(0, crowd)

    if _is_ample(dice, shape.budget or roomy, 0.3):
        budget = max(model_len, longest * dice.between(1, crowd))
    elif chunked:
        least = seats if load in _CROWDED else 1 + longest // 24
        budget = dice.pick(
            (dice.between(least, longest + least), dice.smallish(least, longest + seats))
        )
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
        options=_options(subject, dice),
    )


def _is_ample(dice: Dice, room: Room | None, probability: float) -> bool:
    return dice.chance(probability) if room is None else room is Room.AMPLE


def _block_size(dice: Dice, load: Load) -> int:
    if load is Load.TINY:
        return dice.pick((1, 1, 2, 2, 2, 3, 4))
    return dice.pick((1, 4, 16, 16, 32) if load is Load.DEEP else (1, 2, 2, 3, 4, 4, 5, 8, 16))


def _longest_request(dice: Dice, load: Load, size: int, patience: int) -> int:
    match load:
        case Load.TINY:
            longest = size * dice.between(2, max(4, 10 // size))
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
