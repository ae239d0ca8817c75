"""The copy engine that the suite plays, as an adapter meets it."""

from contextlib import suppress

import pytest
from attrs import evolve

from stepcheck import AdapterError, Config, Engine, Scenario, ScriptedRequest, Step, Transfer
from stepcheck.run.copy_engine import CopyEngine
from stepcheck.run.runner import play

MESSAGE = Transfer(0, "host")


def started(*streams, delays=(), failures=(), may_fail=True):
    engine = CopyEngine(delays, failures)
    transfers = [evolve(MESSAGE, stream=stream, may_fail=may_fail) for stream in streams]
    return engine, [engine.start(transfer, 10) for transfer in transfers]


def ended(engine, number, step, wait=False):
    return [(each.number, each.ok) for each in engine.poll(number, step, wait)]


def test_a_transfer_ends_at_the_first_poll_once_it_is_due():
    engine, _ = started(None, delays=[2])
    assert (ended(engine, 0, 11), engine.outcome(0)) == ([], None)
    assert (ended(engine, 0, 12), engine.outcome(0)) == ([(0, True)], True)
    assert (ended(engine, 0, 13), engine.outcome(0)) == ([], True)


def test_a_transfer_is_not_due_before_the_earlier_ones_of_its_stream():
    _, notices = started("s", "s", "t", None, "s", delays=[3, 1, 1, 2])
    assert [(each.number, each.delay) for each in notices] == list(enumerate([3, 3, 1, 2, 3]))


def test_a_wait_ends_the_earlier_ones_of_its_stream_first_and_no_others():
    engine, _ = started("s", "t", "s", "s", delays=[9] * 4, failures=[0])
    assert ended(engine, 2, 10, wait=True) == [(0, False), (2, True)]
    assert [engine.outcome(number) for number in range(4)] == [False, None, True, None]


def test_a_stream_that_was_waited_for_delays_nothing():
    engine, _ = started("s", delays=[9])
    ended(engine, 0, 10, wait=True)
    assert engine.start(evolve(MESSAGE, stream="s"), 10).delay == 0


@pytest.mark.parametrize("may_fail", [False, True])
def test_only_a_transfer_that_may_fail_does(may_fail):
    engine, _ = started(None, failures=[0], may_fail=may_fail)
    assert ended(engine, 0, 10) == [(0, not may_fail)]


@pytest.mark.parametrize(
    ("host_blocks", "call", "cause"),
    [
        *((1, lambda e, n=n: e.poll(n), "never returned") for n in (1, -1, None, "0", 0.0)),
        (1, lambda executor: executor.transfer((0, "host")), "takes a Transfer"),
        (0, lambda executor: None, "needs host_blocks or prefill_ranks"),
    ],
)
def test_a_wrong_call_is_the_adapter_s_fault_even_if_it_is_swallowed(host_blocks, call, cause):
    class Careless(Engine):
        def submit(self, request):
            pass

        def step(self):
            with suppress(Exception):
                self.executor.transfer(MESSAGE)
                call(self.executor)
            return Step()

    config = Config(4, 1, 1, 4, 4, host_blocks=host_blocks)
    with pytest.raises(AdapterError, match=cause):
        play(Careless, Scenario(config, [ScriptedRequest("a", [7], 1)]))
