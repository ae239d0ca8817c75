"""Read a row from what an engine hands to its attention kernel, and a model's answer as logits."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from stepcheck_spec.records import Row


class KernelError(Exception):
    """A real kernel would fail on these inputs, or compute something else than the rows say."""


def check_longest(name: str, stated: int, bounds: Sequence[int]) -> None:
    """Flash attention is told the length of its longest row, and computes nothing beyond that."""
    longest = max((end - start for start, end in pairwise(bounds)), default=0)
    if stated < longest:
        raise KernelError(f"{name} is {stated}, and the longest row has {longest}")


def first_of(positions: Sequence[int]) -> int:
    """Where a row starts. It has no way to say that its positions do not follow each other."""
    if not positions or list(positions) != list(range(positions[0], positions[0] + len(positions))):
        raise KernelError(f"a row has the positions {list(positions)}")
    return positions[0]


def row_through_slots(
    request_id: str,
    tokens: Sequence[int],
    positions: Sequence[int],
    keys: Sequence[int],
    write_slots: Sequence[int] | None,
) -> Row:
    """A kernel lines its queries up with the last keys, whatever positions the model is told.

    Where the two disagree, the row takes the position that is off, and the checker sees the shift.
    """
    implied = len(keys) - len(tokens)
    starts = (position - index for index, position in enumerate(positions))
    start = next((start for start in starts if start != implied), implied)
    slots = keys[max(implied - start, 0) :]
    return Row(request_id, start, tokens, slots=slots, write_slots=write_slots)


def row_through_blocks(
    request_id: str,
    tokens: Sequence[int],
    positions: Sequence[int],
    table: Sequence[int],
    block_size: int,
    num_keys: int,
    write_slots: Sequence[int] | None = None,
) -> Row:
    """The same for a kernel that reads `num_keys` through a block table padded with -1."""
    blocks = list(table[: -(-num_keys // block_size)])
    if -1 in blocks:
        del blocks[blocks.index(-1) :]
    start = num_keys - len(tokens)
    if list(positions) == list(range(start, num_keys)):
        return Row(request_id, start, tokens, blocks, write_slots=write_slots)
    keys = [block * block_size + offset for block in blocks for offset in range(block_size)]
    return row_through_slots(request_id, tokens, positions, keys[:num_keys], write_slots)


def logits_for(tokens: Sequence[int], ends: Sequence[int], length: int) -> NDArray[np.float32]:
    """Logits for `length` packed positions, which pick each token just before its row's end.

    Any other position picks 0, which no model samples, so an engine that looks there is caught.
    """
    logits = np.zeros((length, max(tokens, default=0) + 1), np.float32)
    for token, end in zip(tokens, ends, strict=True):
        logits[end - 1 : end, token] = 1
    return logits
