"""The source of a generator's choices. Low answers make plain scenarios."""

from collections.abc import Sequence
from random import Random
from typing import TypeVar

T = TypeVar("T")


class Choices:
    """Seeded pseudo-random choices. A subclass lets Hypothesis make them instead."""

    def __init__(self, seed: int | str) -> None:
        self._random = Random(seed).random

    def below(self, bound: int) -> int:
        return int(self._random() * bound)

    def chance(self, probability: float) -> bool:
        return self._random() < probability

    def between(self, low: int, high: int) -> int:
        """Both ends included. An empty range gives `low`."""
        return low + self.below(high - low + 1) if high > low else low

    def smallish(self, low: int, high: int) -> int:
        """Like `between`, with each order of magnitude about as likely as the next."""
        span = max(0, high - low)
        return low + self.between(0, span >> self.between(0, span.bit_length() - 1))

    def pick(self, choices: Sequence[T]) -> T:
        return choices[self.between(0, len(choices) - 1)]

    def near(self, value: int) -> int:
        """A boundary, or one to either side of it."""
        return value + self.pick((0, 0, -1, 1))
