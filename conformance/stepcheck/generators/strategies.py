"""The generator as a Hypothesis strategy.

Hypothesis answers the generator's questions, and shrinks a failure by lowering and deleting its
answers. Lowering works because low answers make plain scenarios. Deleting works because each
request is drawn as one unit, together with the answer that says that there is another.
"""

from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING

from attrs import evolve
from hypothesis import strategies as st

from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.scenario import Scenario

if TYPE_CHECKING:
    from hypothesis.internal.conjecture.data import ConjectureData

_LARGEST_DRAW = 100
"""From 100 up, Hypothesis favours numbers that it finds in the user's source. An edit there would
then change a seed's scenarios, so a larger number is drawn digit by digit."""
_GRADES = 20
"""Odds are rounded to so many parts."""
_ODDS_OF_REACHING_THE_FEWEST = 0.95
_MOST_DELETABLE = 20
"""A load of more requests needs them all, and asking about each would only cost time."""


class DrawnChoices(Choices):
    """Choices that Hypothesis makes."""

    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def below(self, bound: int) -> int:
        if bound <= _LARGEST_DRAW:
            return self._draw(_below(bound))
        high = self.below(-(-bound // _LARGEST_DRAW))
        return high * _LARGEST_DRAW + self.below(min(_LARGEST_DRAW, bound - high * _LARGEST_DRAW))

    def chance(self, probability: float) -> bool:
        return self.below(_GRADES) >= _GRADES - round(_GRADES * probability)

    def repeat(self, low: int, high: int, draw: Callable[[], None]) -> None:
        """It may stop short of `low`, though seldom, or a failure could not shrink below that."""
        if low > _MOST_DELETABLE:
            super().repeat(low, high, draw)
            return
        for done in range(high):
            odds = _ODDS_OF_REACHING_THE_FEWEST if done < low else 1 - 1 / (high - done + 1)
            if not self._draw(_perhaps(type(self), odds, draw, done == 0)):
                return


class ShrinkableChoices(DrawnChoices):
    """For a test in which Hypothesis also shrinks.

    A chance is a biased coin here, and not a graded number. The shrinker then has one value to try
    for it, where it would search for the lowest grade that still says yes.
    """

    def chance(self, probability: float) -> bool:
        return self._draw(_coin(min(max(probability, 0.0), 1.0)))


class _Coin(st.SearchStrategy[bool]):
    """`st.booleans` takes no odds."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self._probability = probability

    def do_draw(self, data: "ConjectureData") -> bool:
        return data.draw_boolean(self._probability)


_coin = cache(_Coin)


@st.composite
def _perhaps(
    draw: st.DrawFn, kind: type[DrawnChoices], odds: float, unit: Callable[[], None], surely: bool
) -> bool:
    """One unit of a repetition. The first is asked about too, so that all units look alike."""
    if not kind(draw).chance(odds) and not surely:
        return False
    unit()
    return True


@cache
def _below(bound: int) -> st.SearchStrategy[int]:
    return st.integers(0, bound - 1)


@st.composite
def of_shape(draw: st.DrawFn, target: Target, shape: Shape) -> Scenario:
    """Scenarios of one shape that an engine can take. They are small, unless the shape says so."""
    choices = DrawnChoices(draw)
    return generate(target, choices, evolve(shape, load=shape.load or choices.pick(loads.SMALL)))
