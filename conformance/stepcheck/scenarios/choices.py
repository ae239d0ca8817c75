"""The source of a generator's choices.

A generator never calls `random`. It asks a `Choices`, so that one generator serves both the suite's
own search, which answers from a seed, and Hypothesis, which answers from its buffer and shrinks by
lowering the answers. Generators are therefore written so that low answers make plain scenarios:
the plainest option comes first in every list.
"""

from collections.abc import Callable, Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")

_BESIDE_A_BOUNDARY = (0, 0, -1, 1)


class Choices:
    """Seeded pseudo-random choices. A subclass lets Hypothesis make them instead."""

    def __init__(self, seed: int | str) -> None:
        self._random = Random(seed).random

    def below(self, bound: int) -> int:
        return int(self._random() * bound)

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def repeat(self, low: int, high: int, draw: Callable[[], None]) -> None:
        """Call `draw` from `low` to `high` times. Hypothesis can delete any one of the calls."""
        for _ in range(self.between(low, high)):
            draw()

    def between(self, low: int, high: int) -> int:
        """Both ends included. An empty range gives `low`."""
        return low + self.below(high - low + 1) if high > low else low

    def smallish(self, low: int, high: int) -> int:
        """Like `between`, with each order of magnitude about as likely as the next."""
        span = max(0, high - low)
        return low + self.between(0, span >> self.between(0, span.bit_length() - 1))

    def pick(self, options: Sequence[T]) -> T:
        """An option that is listed twice is twice as likely."""
        return options[self.between(0, len(options) - 1)]

    def weighted(self, options: Sequence[tuple[T, int]]) -> T:
        """Each option comes with its weight."""
        left = self.below(sum(weight for _, weight in options))
        for option, weight in options:
            if left < weight:
                return option
            left -= weight
        raise ValueError("there is no option to pick")

    def near(self, value: int) -> int:
        """A boundary, or one to either side of it."""
        return value + self.pick(_BESIDE_A_BOUNDARY)
