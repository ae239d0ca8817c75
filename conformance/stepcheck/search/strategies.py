"""The generator as a Hypothesis strategy."""

from functools import cache

from attrs import evolve
from hypothesis import strategies as st

from stepcheck.search.dice import Dice
from stepcheck.search.generate import generate
from stepcheck.search.shapes import SMALL, Shape
from stepcheck.subject import Subject
from stepcheck_spec.scenario import Scenario


@cache
def _below(bound: int) -> st.SearchStrategy[int]:
    return st.integers(0, bound - 1)


class _DrawnDice(Dice):
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def below(self, bound: int) -> int:
        return self._draw(_below(bound))

    def chance(self, probability: float) -> bool:
        return self.below(20) >= 20 - round(20 * probability)


@st.composite
def scenarios(draw: st.DrawFn, subject: Subject, shape: Shape) -> Scenario:
    """Scenarios of one shape that an engine can take. They are small, unless the shape says so."""
    load = shape.load or draw(st.sampled_from(SMALL))
    return generate(subject, _DrawnDice(draw), evolve(shape, load=load))
