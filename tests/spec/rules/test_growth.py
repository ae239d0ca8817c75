"""no-growth, and the census by which a Python engine is weighed."""

import asyncio
from collections import deque
from contextlib import closing

from attrs import evolve

from stepcheck import Config, Scenario, ScriptedRequest
from stepcheck.run.runner import play
from stepcheck_adapters.reference import Reference
from stepcheck_spec.census import census
from tests.spec.rules.cases import clause, exercises

POOL = Config(8, 2, block_size=2, num_blocks=4, max_model_len=8, prefix_cache=True)
SOAK = Scenario(POOL, [ScriptedRequest(id, [7, 8, 9, ord(id)], 2) for id in "abc"], soak=True)


@clause("no-growth", "grows", legal=[lambda: deque(maxlen=500)], illegal=[list, deque])
def test_an_engine_may_remember_only_so_much(container):
    class Remembers(Reference):
        def __init__(self, config, executor):
            super().__init__(config, executor)
            self.log = container()

        def submit(self, request):
            self.log.append(request.id)
            super().submit(request)

    outcome = play(Remembers, SOAK)
    assert outcome.violation is None or "Remembers.log" in outcome.violation.message
    return outcome


@exercises("no-growth", no=[{"soak": False}, {"config": evolve(POOL, num_blocks=99)}], yes=[{}])
def test_growth_needs_more_traffic_than_the_pool_holds(changes):
    return play(Reference, evolve(SOAK, **changes))


def test_entries_are_counted_under_the_nearest_attribute():
    class Slotted:
        __slots__ = ("table",)

    class Outer:
        pass

    outer = Outer()
    outer.inner, outer.shunned = [Slotted()], bytearray(5)
    outer.inner[0].table = {"a": [1, 2], "b": [outer]}
    assert census(outer, apart_from=bytearray) == {"Outer.inner": 1, "Slotted.table": 5}


def test_an_engine_on_asyncio_can_be_weighed():
    with closing(asyncio.new_event_loop()) as loop:
        future = loop.create_future()
        future.set_result([1, 2, 3])
        assert sum(census(future, apart_from=asyncio.AbstractEventLoop).values()) == 3
