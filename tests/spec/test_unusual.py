"""Correct engines raise no alarm, however unusual they are."""

import pytest

from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.rules.catalogue import applicable
from tests import unusual
from tests.unusual.scenarios import draw_scenario


def scenarios(engine):
    """Some from the suite's own search, and some from a generator that shares nothing with it."""
    target = Target(engine.__name__, engine)
    for load, count in {loads.TINY: 100, loads.ORDINARY: 30, loads.PATIENT: 5}.items():
        for seed in range(count):
            yield generate(target, Choices(f"{target.name} {seed}"), Shape(load=load))
    for seed in range(65):
        yield draw_scenario(engine, seed)


def out_of_reach(engine):
    """The rules that an engine gives the checker no means to try."""
    if issubclass(engine, unusual.Hidden):
        return {"kv-integrity"}
    return {"exclusion-reason"} if engine is unusual.BatchPerRow else set()


@pytest.mark.parametrize("engine", unusual.UNUSUAL)
def test_no_false_alarm(engine):
    exercised = set()
    for scenario in scenarios(engine):
        outcome = play(engine, scenario)
        assert outcome.violation is None, scenario
        exercised |= outcome.exercised
    assert exercised == {rule.id for rule in applicable(engine.profile)} - out_of_reach(engine)
