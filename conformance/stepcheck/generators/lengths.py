"""Draws lengths that sit on a config's boundaries.

Off-by-one bugs live where a prompt ends exactly at the edge of a block, of the budget or of the
pool, or one token to either side. A uniform draw would seldom land there.
"""

from enum import Enum, auto

from stepcheck.scenarios.load import Stage

_MOST_SHORT_OUTPUT = 3
_MOST_OVER_A_CEILING = 3


class _Place(Enum):
    SHORT = auto()
    ANYWHERE = auto()
    BLOCK_EDGE = auto()
    BUDGET = auto()
    LIMIT = auto()


_OF_A_PROMPT = (
    (_Place.SHORT, 2),
    (_Place.ANYWHERE, 2),
    (_Place.BLOCK_EDGE, 2),
    (_Place.BUDGET, 1),
    (_Place.LIMIT, 1),
)
_OF_AN_OUTPUT = (_Place.SHORT, _Place.ANYWHERE, _Place.BLOCK_EDGE, _Place.LIMIT)


def prompt_length(stage: Stage, most: int) -> int:
    """Between 1 and `most`."""
    choices, config = stage.choices, stage.config
    match choices.weighted(_OF_A_PROMPT):
        case _Place.SHORT:
            length = choices.smallish(1, most)
        case _Place.ANYWHERE:
            length = choices.between(1, most)
        case _Place.BLOCK_EDGE:
            blocks = choices.smallish(1, most // config.block_size)
            length = choices.near(blocks * config.block_size)
        case _Place.BUDGET:
            chunks = choices.between(1, 2)
            length = choices.near(chunks * config.max_batch_tokens)
        case _Place.LIMIT:
            length = most - choices.between(0, 2)
    return max(1, length) if length <= most else choices.between(1, most)


def output_length(stage: Stage, prompt: int, room: int) -> int:
    """A value for `max_tokens`, after a prompt of this length. It may be a little over `room`."""
    choices, size = stage.choices, stage.config.block_size
    match choices.pick(_OF_AN_OUTPUT):
        case _Place.SHORT:
            return choices.between(1, _MOST_SHORT_OUTPUT)
        case _Place.ANYWHERE:
            return choices.between(1, room)
        case _Place.BLOCK_EDGE:
            blocks = choices.between(1, 2)
            return max(1, choices.near(blocks * size - prompt % size))
    return max(1, room - choices.pick((0, 0, 1)))


def oversize(stage: Stage) -> int:
    """A size just over what fits, or just over one of the limits that an engine might check."""
    choices, config, largest = stage.choices, stage.config, stage.largest
    ceilings = (largest, largest, config.max_model_len, config.num_blocks * config.block_size)
    size = choices.pick(ceilings) + choices.between(1, _MOST_OVER_A_CEILING)
    return max(largest + 1, min(size, 3 * largest))
