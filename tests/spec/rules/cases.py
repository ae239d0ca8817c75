"""Turn a function from a value to an outcome into a test of both sides of a boundary."""

from functools import partial

import pytest

BROKEN = set()
"""The rule and the clause of every test that breaks one."""
ILLEGAL = []
"""Those tests' runs, as functions without arguments, for whatever else needs every violation."""
EXERCISED = set()
"""The rules whose `exercised` is tested both ways."""


def charge(outcome):
    return outcome.violation and (outcome.violation.rule, outcome.violation.clause)


def clause(rule, name, *, legal, illegal):
    """The legal values raise no alarm, and the illegal ones are charged to this very clause."""
    assert legal and illegal
    BROKEN.add((rule, name))

    def decorate(run):
        ILLEGAL.extend(partial(run, value) for value in illegal)

        @_both_ways(legal=legal, illegal=illegal)
        def test(value, side):
            outcome = run(value)
            assert charge(outcome) == ((rule, name) if side == "illegal" else None), outcome

        return test

    return decorate


def exercises(rule, *, no, yes):
    """No value raises an alarm, and only those in `yes` count as a trial of the rule."""
    assert no and yes
    EXERCISED.add(rule)

    def decorate(run):
        @_both_ways(no=no, yes=yes)
        def test(value, side):
            outcome = run(value)
            assert outcome.violation is None
            assert (rule in outcome.exercised) == (side == "yes")

        return test

    return decorate


def _both_ways(**sides):
    cases = [
        pytest.param(value, side, id=f"{side}-{index}")
        for side, values in sides.items()
        for index, value in enumerate(values)
    ]
    return pytest.mark.parametrize(("value", "side"), cases)
