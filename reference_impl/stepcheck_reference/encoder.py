"""The encoder's budget and cache, which may cut a chunk of a prompt short.

An item is encoded whole, in the batch of the first row that needs it, and kept for later chunks and
other requests. Nothing counts references. An encoding is *pinned* just while this batch needs it,
or a running request is part way through it, and any other may be evicted. So a request that waits
for room holds none, and two requests can never wait for each other.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterable

from stepcheck_reference.state import RequestState
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config, Exclusion, Request


class Encoder:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.drops: list[str] = []
        self.encodes: list[str] = []
        self.obstacle: Exclusion | None = None
        """Set once a request could not run. Later ones then take no room, or it could starve."""
        self._held: OrderedDict[str, int] = OrderedDict()  # Least recently used first.
        self._pinned: dict[str, int] = {}
        self._stale = False

    def can_serve(self, request: Request) -> bool:
        """Whether it would get through with the encoder, and the whole budget, to itself."""
        config, sizes = self.config, {item.id: item.size for item in request.media}.values()
        if config.whole_items and any(i.length > config.max_batch_tokens for i in request.media):
            return False
        at_once = max(sizes, default=0) if config.chunked_prefill else sum(sizes)
        return not (0 < config.encoder_budget < at_once or 0 < config.encoder_cache < at_once)

    def begin_step(self, running: Iterable[RequestState]) -> None:
        self.drops, self.encodes, self.obstacle = [], [], None
        if self._stale:
            self.drops, self._held, self._stale = list(self._held), OrderedDict(), False
        self._pinned = {
            item.id: item.size
            for state in (running if self._held else ())
            for item in state.request.media
            if item.id in self._held and item.is_cut_at(state.computed)
        }

    def forget(self) -> None:
        """After new weights. The next batch says so, since only a batch can drop."""
        self._stale = True

    def reach(self, state: RequestState, start: int, end: int) -> int:
        """How far a row that would like to end there can go. If nowhere, `obstacle` says why."""
        pinned, spent = dict(self._pinned), sum(self._held[id] for id in self.encodes)
        for item in state.request.media:
            if not (needed := item.positions(start, end)):
                continue
            if item.id not in self._held and item.id not in pinned:
                spent += item.size
            is_new = item.id not in pinned
            pinned[item.id] = item.size
            why = self._objection(item, end, spent, sum(pinned.values()))
            if why := why or (self.obstacle if is_new else None):
                if needed[0] > start and self.config.chunked_prefill:
                    return needed[0]
                self.obstacle = why
                return start
        return end

    def take(self, state: RequestState, start: int, end: int) -> None:
        """Have the encodings for a row that `reach` has allowed."""
        items = [item for item in state.request.media if item.positions(start, end)]
        self._pinned |= {item.id: item.size for item in items}
        for item in items:
            if item.id not in self._held:
                self.encodes.append(item.id)
            self._held[item.id] = item.size
            self._held.move_to_end(item.id)
        while sum(self._held.values()) > (self.config.encoder_cache or sys.maxsize):
            victim = next(id for id in self._held if id not in self._pinned)
            del self._held[victim]
            self.drops.append(victim)

    def _objection(self, item: Item, end: int, spent: int, pinned: int) -> Exclusion | None:
        config = self.config
        if config.whole_items and item.is_cut_at(end):
            return Exclusion("whole-item")
        if 0 < config.encoder_budget < spent:
            return Exclusion("encoder-budget", needed=spent, available=config.encoder_budget)
        if 0 < config.encoder_cache < pinned:
            return Exclusion("encoder-cache", needed=pinned, available=config.encoder_cache)
        return None
