"""Draws prompts that resemble one another, as a prefix cache needs in order to go wrong.

A cache can fail by missing a hit, by hitting on blocks that are not ready, or by taking one prefix
for another. So a prompt may repeat an earlier one, continue its conversation, branch off it, or
differ from it in just the way that a careless hash would overlook.
"""

from enum import Enum, auto

from stepcheck.generators.lengths import prompt_length
from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.prompts import private_prompt
from stepcheck_spec.records import TOKEN_IDS
from stepcheck_spec.scenario import ScriptedRequest

_TAIL_SERIALS = (500, 507)
"""The private prompts from which tails are taken. They are few, so that tails repeat too."""
_LONGEST_MOTIF = 3
_LONGEST_REPLY = 2
"""What the user adds to a conversation, in tokens."""
_SECOND_BYTE, _HIGHEST_BIT = 1 << 8, 13


class _Likeness(Enum):
    SAME = auto()
    NEXT_TURN = auto()
    CUT_OR_EXTENDED = auto()
    BRANCH = auto()
    NEAR_MISS = auto()


_LIKENESSES = (
    (_Likeness.SAME, 2),
    (_Likeness.NEXT_TURN, 1),
    (_Likeness.CUT_OR_EXTENDED, 1),
    (_Likeness.BRANCH, 1),
    (_Likeness.NEAR_MISS, 3),
)


class _Slip(Enum):
    SWAPPED_TOKENS = auto()
    MISSING_BLOCK = auto()
    DOUBLED_BLOCK = auto()
    FLIPPED_BIT = auto()


_SLIPS = (*_Slip, _Slip.FLIPPED_BIT)


def repetitive(choices: Choices, length: int) -> tuple[int, ...]:
    """It has equal blocks after different prefixes, and the model's own tokens may continue it."""
    size = choices.between(1, _LONGEST_MOTIF)
    motif = tuple(choices.pick(model.VOCABULARY) for _ in range(size))
    return (motif * length)[:length]


def resembling(stage: Stage, kin: ScriptedRequest, length: int) -> tuple[int, ...]:
    """A prompt like that of `kin`. Where its likeness leaves the length open, it has `length`."""
    choices = stage.choices
    tail = private_prompt(choices.between(*_TAIL_SERIALS), length)
    match choices.weighted(_LIKENESSES):
        case _Likeness.SAME:
            return kin.prompt
        case _Likeness.NEXT_TURN:
            answer = model.continuation(kin.namespace, kin.prompt, kin.max_tokens, kin.media)
            heard = choices.pick((len(answer), choices.between(1, len(answer))))
            return kin.prompt + answer[:heard] + tail[: choices.between(0, _LONGEST_REPLY)]
        case _Likeness.CUT_OR_EXTENDED:
            return (kin.prompt + tail)[:length]
        case _Likeness.BRANCH:
            shared = prompt_length(stage, len(kin.prompt))
            return kin.prompt[:shared] + tail[: max(1, length - shared)]
        case _Likeness.NEAR_MISS:
            return _near_miss(choices, kin.prompt, stage.config.block_size)


def _near_miss(choices: Choices, prompt: tuple[int, ...], block_size: int) -> tuple[int, ...]:
    """A prompt that a careless hash would take for this one, in whole or from some block on."""
    tokens = list(prompt)
    at = choices.smallish(0, len(prompt) - 1)
    edge = at - at % block_size
    match choices.pick(_SLIPS):
        case _Slip.SWAPPED_TOKENS:
            tokens[at : at + 2] = reversed(tokens[at : at + 2])
        case _Slip.MISSING_BLOCK:
            del tokens[edge : edge + block_size]
        case _Slip.DOUBLED_BLOCK:
            tokens[edge:edge] = tokens[edge : edge + block_size]
        case _Slip.FLIPPED_BIT:
            bit = choices.pick((1, _SECOND_BYTE, 1 << choices.between(1, _HIGHEST_BIT)))
            flipped = tokens[at] ^ bit
            tokens[at] = flipped if flipped in TOKEN_IDS else TOKEN_IDS[at % len(TOKEN_IDS)]
    return tuple(tokens) or prompt
