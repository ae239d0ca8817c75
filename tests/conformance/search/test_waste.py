"""Faults that give right tokens, and that the search must find all the same."""

import pytest
from attrs import evolve

from benchmarks.hunt import hunt
from stepcheck import Output
from stepcheck_adapters.reference import Reference
from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.cache import Cache
from stepcheck_spec.cache_records import CACHE_FEATURES

OTHER_CACHES = {*CACHE_FEATURES, "offload", "disaggregation"}


class Rewired(Reference):
    """It rewires the plain cache, and so has none of the features that bring another."""

    cache, pool = Cache, BlockPool
    profile = evolve(Reference.profile, features=Reference.profile.features - OTHER_CACHES)

    def __init__(self, config, executor):
        super().__init__(config, executor)
        for scheduler in self.schedulers:
            scheduler._queues.cache.__class__ = self.cache
            scheduler._queues.cache.pool.__class__ = self.pool


class ReservesPastTheModel(Rewired):
    class cache(Cache):
        def reserve(self, state, end):
            super().reserve(state, end)
            if self.pool.free > 8:
                super().reserve(state, end + 1 + self.block_size)


class ForgetsAnAbortedPrompt(Rewired):
    class cache(Cache):
        def release(self, state):
            pool = self.pool
            for block in state.blocks if state.finish == "aborted" and not state.output else ():
                if pool._references[block] == 1 and block in pool._hash_of:
                    del pool._block_of[pool._hash_of.pop(block)]
            super().release(state)


class EvictsBeforeItMust(Rewired):
    class pool(BlockPool):
        def allocate(self, count):
            if self._evictable and len(self._empty) == 1:
                self._empty.append(self._evict())
            return super().allocate(count)


class KeepsEvictedHashes(Rewired):
    class pool(BlockPool):
        def _evict(self):
            self._block_of[b"gone" + self._hash_of[next(iter(self._evictable))]] = 0
            return super()._evict()


class DeliversTheTokenInFlight(Reference):
    def abort(self, request_id):
        for scheduler in self.schedulers:
            state = scheduler._open.get(request_id)
            if state and state.in_flight == 1:
                results, row = state.newest
                scheduler._outputs.append(Output(request_id, results[row].tokens[:1]))
        super().abort(request_id)


@pytest.mark.parametrize(
    ("engine", "code"),
    [
        (ReservesPastTheModel, "table-width/wide"),
        (ForgetsAnAbortedPrompt, "no-lost-hit/hit"),
        (EvictsBeforeItMust, "no-lost-hit/evicted"),
        (KeepsEvictedHashes, "no-growth/grows"),
        (DeliversTheTokenInFlight, "no-token-after-abort/token"),
    ],
)
def test_the_search_finds_waste(engine, code):
    only = evolve(engine.profile, promises=code.partition("/")[0])
    promising = type("Promising", (engine,), {"profile": only})
    result = hunt(promising, scenarios=2000, wanted=lambda found: found.violation.code == code)
    assert result.finding
