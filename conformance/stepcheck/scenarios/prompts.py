"""Prompts that share no prefix with any other, which a scenario file gives as a mere length.

Most requests in a reproducer only need to be different from each other. Writing `"prompt": 15` in
place of fifteen ids keeps such a file readable. Stored scenarios rely on the tokens chosen here.
"""

from collections.abc import Sequence
from itertools import count

from stepcheck_spec.media_records import Item
from stepcheck_spec.records import TOKEN_IDS

PLACEHOLDER = 6
"""At the positions of an item, in such a prompt and in all that the search draws."""

_FIRST = 1000
_SPAN = TOKEN_IDS.stop - _FIRST
_STRIDE = 97
"""Coprime with the span, so that every serial number has a first token of its own."""


def private_prompt(serial: int, length: int) -> tuple[int, ...]:
    """Counts up from a token that depends on `serial`, and that the shadow model never samples."""
    return tuple([_FIRST + (serial * _STRIDE + at) % _SPAN for at in range(length)])


def private_prompts(prompts: Sequence[int | tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Replace each number with that many tokens, of which the first starts no other prompt."""
    taken = {prompt[0] for prompt in prompts if not isinstance(prompt, int) and prompt}
    filled = []
    for index, prompt in enumerate(prompts):
        if isinstance(prompt, int):
            serial = next(each for each in count(index) if private_prompt(each, 1)[0] not in taken)
            prompt = private_prompt(serial, prompt)
            taken.update(prompt[:1])
        filled.append(prompt)
    return filled


def with_placeholders(prompt: tuple[int, ...], media: Sequence[Item]) -> tuple[int, ...]:
    covered = {position for item in media for position in item.positions(end=len(prompt))}
    return (
        tuple(PLACEHOLDER if at in covered else each for at, each in enumerate(prompt))
        if media
        else prompt
    )
