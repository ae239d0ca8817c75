from functools import partial

import pytest

from stepcheck_adapters.lockstep import Lockstep
from stepcheck_adapters.reference import Reference
from stepcheck_reference import Phased
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Step
from tests.reference.toys import Counter, start


def run(*scripts):
    """Each rank enters the collectives that its script names. "!" raises."""
    model, left = Counter(), []
    lockstep = Lockstep(len(scripts), model)

    def gather(rank, name):
        if name == "!":
            raise KeyError(rank)
        return lockstep.group(rank).all_gather(name, f"{name}{rank}")

    def play(rank):
        try:
            return tuple(gather(rank, name) for name in scripts[rank])
        finally:
            left.append(rank)

    try:
        return lockstep.run([partial(play, rank) for rank in range(len(scripts))]), model
    finally:
        assert sorted(left) == list(range(len(scripts))), "a rank was left parked"


def test_every_rank_gets_every_value_and_the_ranks_take_turns():
    results, model = run("ab", "ab")
    assert results == [(["a0", "a1"], ["b0", "b1"])] * 2
    assert model.collectives == [(0, "a"), (1, "a"), (0, "b"), (1, "b")]


def test_different_collectives_are_noted_and_unwound():
    results, model = run("ab", "ac")
    assert results == [None, None]
    assert model.collectives[2:] == [(0, "b"), (1, "c")]


def test_a_rank_that_waits_for_one_that_returned_is_unwound():
    results, model = run("ab", "a")
    assert results == [None, (["a0", "a1"],)]
    assert model.collectives[2:] == [(0, "b")]


def test_an_exception_unwinds_the_other_ranks_and_is_raised():
    with pytest.raises(KeyError):
        run("ab", "a!", "ab")


def test_misuse_is_the_adapters_fault():
    lockstep = Lockstep(2, Counter())
    with pytest.raises(AdapterError, match="takes 2 calls"):
        lockstep.run([int])
    with pytest.raises(AdapterError, match="outside"):
        lockstep.group(0).all_gather("a", 1)


def test_the_adapter_still_gives_a_step_when_its_ranks_disagree():
    engine, model = start(Reference, ranks=2)
    engine.schedulers[1].policy = Phased()
    assert engine.step() == Step()
    assert model.collectives == [(0, "kind"), (1, "wants-prefill")]


def test_an_idle_rank_learns_whether_another_waits_for_it():
    lockstep = Lockstep(2, Counter())
    idle, busy = lockstep.group(0), lockstep.group(1)

    def join_if_awaited():
        return idle.all_gather("vote", 0) if idle.is_awaited() else "slept"

    assert lockstep.run([join_if_awaited, lambda: busy.all_gather("vote", 1)]) == [[0, 1]] * 2
    assert lockstep.run([join_if_awaited, busy.is_awaited]) == ["slept", False]
