"""What every kind of cache must be able to do, and the hashes by which its blocks are found."""

from collections.abc import Sequence

from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.cache import extend_hashes
from stepcheck_reference.state import RequestState
from stepcheck_spec.cache_records import Cache, State, Table
from stepcheck_spec.records import Config

Found = list[int | None]
"""For each whole block of a request, the block that has it cached, if any."""


class Manager:
    """One cache. The kinds differ in `needs`: what must be cached to go on from a position."""

    def __init__(self, config: Config, place: int, pool: BlockPool) -> None:
        self.config = config
        self.cache: Cache = config.caches[place]
        self.size = self.cache.block_size or config.block_size
        self.pool = pool
        self._place = place
        self._hashes: dict[RequestState, list[bytes]] = {}

    def needs(self, length: int) -> slice:
        """The blocks that a row from this position would read, which is at the edge of one."""
        raise NotImplementedError

    def cost(self, state: RequestState, length: int) -> int:
        """The new blocks for the rest of its prefill, after a hit of this length."""
        raise NotImplementedError

    def admit(self, state: RequestState, hit: Sequence[int], length: int) -> None:
        """Take over the blocks of a hit, which are held already, and reserve the others."""
        raise NotImplementedError

    def growth(self, state: RequestState, tokens: int) -> int:
        """The new blocks that a decode of so many tokens would take."""
        return 0

    def address(self, state: RequestState, own: int, drafts: int) -> Table | State:
        """Where its next row is, taking the blocks for that."""
        raise NotImplementedError

    def publish(self, state: RequestState) -> None:
        """Offer what its rows have filled."""

    def begin_step(self, running: Sequence[RequestState]) -> None:
        """Give back what no later batch will read."""

    def release(self, state: RequestState) -> None:
        self._hashes.pop(state, None)

    def find(self, state: RequestState, length: int) -> Found:
        return self.pool.find_each(self.hashes(state, length // self.size))

    def hashes(self, state: RequestState, count: int) -> list[bytes]:
        """Caches may share a pool, so each salts its own."""
        hashes = self._hashes.setdefault(state, [])
        extend_hashes(hashes, state, count, self.size, self._place, self.cache.lookahead)
        return hashes[:count] if len(hashes) > count else hashes
