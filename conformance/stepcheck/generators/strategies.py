"""The generator as a Hypothesis strategy."""

from functools import cache

from attrs import evolve
from hypothesis import strategies as st

from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import SMALL, Shape
from stepcheck_spec.scenario import Scenario


@cache
def _below(bound: int) -> st.SearchStrategy[int]:
    return st.integers(0, bound - 1)


class _DrawnChoices(Choices):
    def __init__(self, draw: st.DrawFn) -> None:
        self._draw = draw

    def below(self, bound: int) -> int:
        return self._draw(_below(bound))

    def chance(self, probability: float) -> bool:
        return self.below(20) >= 20 - round(20 * probability)


@st.composite
def scenarios(draw: st.DrawFn, target: Target, shape: Shape) -> Scenario:
    """Scenarios of one shape that an engine can take. They are small, unless the shape says so."""
    load = shape.load or draw(st.sampled_from(SMALL))
    return generate(target, _DrawnChoices(draw), evolve(shape, load=load))
