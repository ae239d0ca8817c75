"""Correct engines raise no alarm, however unusual they are."""

import pytest

from stepcheck.runner import play
from stepcheck_spec.rules import CORE
from tests import unusual
from tests.unusual.scenarios import draw_scenario


def out_of_reach(engine):
    """The rules that an engine gives the checker no means to try."""
    if issubclass(engine, unusual.Hidden):
        return {"kv-integrity"}
    return {"exclusion-reason"} if engine is unusual.BatchPerRow else set()


@pytest.mark.parametrize("engine", unusual.UNUSUAL)
def test_no_false_alarm(engine, request):
    if engine is unusual.NumpyScalars:
        reason = "a numpy integer as a row's start overflows the digest"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    exercised = set()
    for seed in range(200):
        outcome = play(engine, draw_scenario(engine, seed))
        assert outcome.violation is None, f"seed {seed}"
        exercised |= outcome.exercised
    assert exercised == {rule.id for rule in CORE} - out_of_reach(engine)
