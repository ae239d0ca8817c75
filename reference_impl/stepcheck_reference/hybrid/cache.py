"""Several caches, which must all agree: on where a hit ends, and that there is room."""

from collections import Counter
from collections.abc import Iterable
from math import lcm
from typing import NamedTuple

from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.hybrid.attention import FullAttention
from stepcheck_reference.hybrid.chunk import LocalAttention
from stepcheck_reference.hybrid.drafter import Drafter
from stepcheck_reference.hybrid.manager import Manager
from stepcheck_reference.hybrid.recurrent import RecurrentState
from stepcheck_reference.hybrid.window import SlidingWindow
from stepcheck_reference.state import RequestState
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.records import Config, Exclusion, Reason, Row

MANAGERS: dict[CacheKind, type[Manager]] = {
    CacheKind.FULL: FullAttention,
    CacheKind.WINDOW: SlidingWindow,
    CacheKind.CHUNK: LocalAttention,
    CacheKind.STATE: RecurrentState,
}


class Hit(NamedTuple):
    length: int
    blocks: list[list[int]]
    """For each cache, those that it needs."""


def _with_a_drafter(kind: type[Manager]) -> type[Manager]:
    return Drafter if kind is FullAttention else type(kind.__name__, (Drafter, kind), {})


class HybridCache:
    """It has the methods of `Cache`, so the scheduler does not know which it has."""

    is_copying = False

    def __init__(self, config: Config) -> None:
        self.config = config
        self.pool = BlockPool(config.num_blocks)
        self.managers: list[Manager] = []
        first_id = config.num_blocks
        for place, each in enumerate(config.caches):
            pool = BlockPool(each.num_blocks, first_id) if each.num_blocks else self.pool
            first_id += each.num_blocks or 0
            kind = _with_a_drafter(MANAGERS[each.kind]) if each.lookahead else MANAGERS[each.kind]
            self.managers.append(kind(config, place, pool))
        self._unit = lcm(*(manager.size for manager in self.managers))

    def free_blocks(self) -> tuple[int, tuple[int, ...]]:
        own = (each.pool.free for each in self.managers if each.pool is not self.pool)
        return self.pool.free, tuple(own)

    def begin_step(self, running: list[RequestState]) -> None:
        for manager in self.managers:
            manager.begin_step(running)

    def lookup(self, state: RequestState) -> Hit:
        """The longest that every cache can serve. One that has a longer one may lack this one."""
        longest = (state.length - 1) // self._unit * self._unit * self.config.prefix_cache
        found = [manager.find(state, longest) for manager in self.managers]
        for length in range(longest, 0, -self._unit):
            needed = [each[m.needs(length)] for m, each in zip(self.managers, found, strict=True)]
            if not any(None in blocks for blocks in needed):
                return Hit(length, needed)  # type: ignore[arg-type]
        return Hit(0, [[] for _ in self.managers])

    def covered(self, hit: Hit) -> int:
        return hit.length

    def shortage(self, state: RequestState, hit: Hit) -> Exclusion | None:
        return self._shortage(
            manager.cost(state, hit.length) + manager.pool.count_evictable(blocks)
            for manager, blocks in zip(self.managers, hit.blocks, strict=True)
        )

    def admit(self, state: RequestState, hit: Hit) -> None:
        """All hold their hits first, or one cache's allocation could evict another's."""
        state.computed, state.prefill_end = hit.length, state.length
        for manager, blocks in zip(self.managers, hit.blocks, strict=True):
            manager.pool.hold(blocks)
        for manager, blocks in zip(self.managers, hit.blocks, strict=True):
            manager.admit(state, blocks, hit.length)

    def room(self, state: RequestState) -> int:
        """How many tokens its next decode may have, up to one and all its drafts."""
        for tokens in range(1 + len(state.drafts), 0, -1):
            if not self._shortage(manager.growth(state, tokens) for manager in self.managers):
                return tokens
        return 0

    def row(self, state: RequestState, tokens: tuple[int, ...], drafts: tuple[int, ...]) -> Row:
        """States go last, since their checkpoints take whatever is spare."""
        in_turn = sorted(self.managers, key=lambda each: isinstance(each, RecurrentState))
        places = {each: each.address(state, len(tokens), len(drafts)) for each in in_turn}
        caches = [places[manager] for manager in self.managers]
        id, start = state.request.id, state.computed
        return Row(id, start, tokens + drafts, num_drafts=len(drafts), caches=caches)

    def publish(self, state: RequestState) -> None:
        for manager in self.managers if self.config.prefix_cache and state.running else ():
            manager.publish(state)

    def release(self, state: RequestState) -> None:
        for manager in self.managers:
            manager.release(state)
        state.computed = state.prefill_end = 0

    def _shortage(self, costs: Iterable[int]) -> Exclusion | None:
        needs: Counter[BlockPool] = Counter()
        for manager, cost in zip(self.managers, costs, strict=True):
            needs[manager.pool] += cost
        for pool, cost in needs.items():
            if cost > pool.free:
                return Exclusion(Reason.CACHE_CAPACITY, needed=cost, available=pool.free)
        return None
