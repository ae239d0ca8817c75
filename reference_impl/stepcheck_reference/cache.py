"""The paged KV cache: which blocks each request holds, and which it can share."""

from array import array
from hashlib import sha256

from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.state import RequestState
from stepcheck_spec.records import Config, Exclusion, Reason, Row


class Cache:
    """Only whole blocks are shared, and no row writes into a block that it found: no copies."""

    def __init__(self, config: Config) -> None:
        self.block_size = config.block_size
        self.prefix_cache = config.prefix_cache
        self.pool = BlockPool(config.num_blocks)

    @property
    def is_copying(self) -> bool:
        return False

    def free_blocks(self) -> tuple[int, tuple[int, ...]]:
        """In the config's pool, and in each that a cache has to itself."""
        return self.pool.free, ()

    def begin_step(self, running: list[RequestState]) -> None:
        """Full attention reads every block again, so there is nothing to give back."""

    def blocks_for(self, positions: int) -> int:
        return -(-positions // self.block_size)

    def lookup(self, state: RequestState) -> tuple[int, ...]:
        """Its longest cached prefix, short of the last token, which must run to give logits."""
        if not self.prefix_cache:
            return ()
        count = (state.length - 1) // self.block_size
        self._extend_hashes(state, count)
        return self.pool.find(state.hashes[:count])

    def covered(self, prefix: tuple[int, ...]) -> int:
        return len(prefix) * self.block_size

    def shortage(self, state: RequestState, prefix: tuple[int, ...]) -> Exclusion | None:
        if (cost := self.cost(state, prefix)) > self.pool.free:
            return Exclusion(Reason.CACHE_CAPACITY, needed=cost, available=self.pool.free)
        return None

    def cost(self, state: RequestState, prefix: tuple[int, ...]) -> int:
        """The free blocks that admission would take. A hit is gratis only if someone holds it."""
        return self.blocks_for(state.length) - len(prefix) + self.pool.count_evictable(prefix)

    def admit(self, state: RequestState, prefix: tuple[int, ...]) -> None:
        """Reserve for the whole prefill. Chunk by chunk, it could start, run out, and repeat."""
        self.pool.hold(prefix)
        state.blocks = prefix
        state.published = len(prefix)
        state.computed = len(prefix) * self.block_size
        state.prefill_end = state.length
        self.reserve(state, state.length)

    def room(self, state: RequestState) -> int:
        """How many more positions it could compute, in its own blocks and the free ones."""
        return (len(state.blocks) + self.pool.free) * self.block_size - state.computed

    def reserve(self, state: RequestState, end: int) -> None:
        """Give every position before `end` an address."""
        if end > len(state.blocks) * self.block_size:
            state.blocks += self.pool.allocate(self.blocks_for(end) - len(state.blocks))

    def row(self, state: RequestState, tokens: tuple[int, ...], drafts: tuple[int, ...]) -> Row:
        """Its next row, with blocks for all of it."""
        start = state.computed
        self.reserve(state, start + len(tokens) + len(drafts))
        return Row(state.request.id, start, tokens + drafts, state.blocks, num_drafts=len(drafts))

    def publish(self, state: RequestState) -> None:
        """Offer the blocks that it has filled. A token still in flight cannot be hashed yet."""
        if not self.prefix_cache:
            return
        count = min(state.computed, state.length) // self.block_size
        if count > state.published:
            self._extend_hashes(state, count)
            for index in range(state.published, count):
                self.pool.publish(state.blocks[index], state.hashes[index])
            state.published = count

    def release(self, state: RequestState) -> None:
        """Safe even with a row in flight: the next owner's batch takes effect after it."""
        self.pool.release(state.blocks)
        state.blocks = ()
        state.computed = state.prefill_end = state.published = 0

    def _extend_hashes(self, state: RequestState, count: int) -> None:
        extend_hashes(state.hashes, state, count, self.block_size)


def extend_hashes(
    hashes: list[bytes], state: RequestState, count: int, size: int, salt: int = 0, ahead: int = 0
) -> None:
    """KV depends on all that came before, so each hash covers the last, and the namespace."""
    for index in range(len(hashes), count):
        parent = hashes[-1] if hashes else _digest(repr((salt, state.request.namespace)).encode())
        tokens = array("q", state.identity(index * size, (index + 1) * size + ahead))
        hashes.append(_digest(parent + tokens.tobytes()))


def _digest(data: bytes) -> bytes:
    return sha256(data).digest()
