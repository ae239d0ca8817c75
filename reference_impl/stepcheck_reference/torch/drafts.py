"""Prompt-lookup speculation: text tends to repeat itself."""

from collections.abc import Sequence

import numpy as np

LONGEST_MATCH = 3


def propose(context: np.ndarray, count: int) -> list[int]:
    """Guess `count` tokens: those that last followed the longest match of the context's end."""
    last = len(context) - 1
    ends = np.flatnonzero(context[:last] == context[last])
    for back in range(1, min(LONGEST_MATCH, last)):
        longer = ends[(ends >= back) & (context[ends - back] == context[last - back])]
        if not len(longer):
            break
        ends = longer
    # The contract asks for `count` drafts, match or not. A match near the end is taken as a cycle.
    following = context[ends[-1] + 1 :] if len(ends) else context[last:]
    guesses: list[int] = np.resize(following[:count], count).tolist()
    return guesses


def verify(drafts: Sequence[int], sampled: Sequence[int]) -> Sequence[int]:
    """Keep the sampled tokens up to the first that its draft missed.

    Each kept token is the one that plain decoding would have drawn, at any temperature.
    """
    missed = (at for at, draft in enumerate(drafts) if draft != sampled[at])
    return sampled[: next(missed, len(drafts)) + 1]
