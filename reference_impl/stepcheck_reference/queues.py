"""Where a request is: waiting (it holds nothing) or running (it holds a seat and blocks)."""

from bisect import bisect_left, insort
from operator import attrgetter
from typing import Any, TypeAlias

from stepcheck_reference.cache import Cache
from stepcheck_reference.encoder import Encoder
from stepcheck_reference.hybrid import HybridCache
from stepcheck_reference.state import RequestState

AnyCache: TypeAlias = Cache | HybridCache

_place = attrgetter("place")


class Queues:
    """Both queues have the most urgent first. Running does not mean being in every batch."""

    def __init__(self, cache: AnyCache, encoder: Encoder) -> None:
        self.cache = cache
        self.encoder = encoder
        self.waiting: list[RequestState] = []
        self.running: list[RequestState] = []

    def add(self, state: RequestState) -> None:
        insort(self.waiting, state, key=_place)

    def remove(self, state: RequestState) -> None:
        """The one way out of either queue, so that no path can forget the blocks."""
        queue = self.running if state.running else self.waiting
        del queue[bisect_left(queue, state.place, key=_place)]
        self.cache.release(state)

    def admit(self, state: RequestState, prefix: Any) -> None:
        self.remove(state)
        self.cache.admit(state, prefix)
        insort(self.running, state, key=_place)

    def preempt(self, state: RequestState) -> None:
        """Drop its KV, to be recomputed. It keeps its place, ahead of later arrivals."""
        self.remove(state)
        self.add(state)
