"""A prefix cache whose blocks can also come from host memory, or from another rank's pool.

A *fetch* copies blocks into this rank's prefix cache while their request waits, which then hits on
them as on any others. So a fetch that fails costs only a recomputation, and the step loop knows
nothing of it. Every copy runs beside the batches, and each safeguard here closes one race.
docs/explanation/moving-kv.md goes through them.
"""

from collections.abc import Callable, Sequence

from attrs import define

from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.cache import Cache
from stepcheck_reference.state import RequestState
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config, Exclusion, Transfer

FETCHING = Exclusion("fetching")


@define(eq=False)
class _Copy:
    """It holds its blocks at both ends, so that neither is reused while it may touch them."""

    transfer: Transfer
    source: BlockPool
    destination: BlockPool
    hashes: Sequence[bytes]
    starts_in: int
    number: int | None = None

    def finish(self, ok: bool) -> None:
        """Only now may the copies be found, and only if they have arrived."""
        sources, destinations = zip(*self.transfer.blocks, strict=True)
        for block, name in zip(destinations, self.hashes, strict=True) if ok else ():
            self.destination.publish(block, name)
        self.source.release(sources)
        self.destination.release(destinations)


class TieredCache(Cache):
    def __init__(
        self, config: Config, executor: Executor, rank: int, pool_of: Callable[[int], BlockPool]
    ) -> None:
        super().__init__(config)
        self._config, self._executor, self._rank, self._pool_of = config, executor, rank, pool_of
        self._host, self._host_name = BlockPool(config.host_blocks), f"host {rank}"
        self._copies: list[_Copy] = []
        self._fetches: dict[RequestState, _Copy] = {}

    @property
    def is_copying(self) -> bool:
        return bool(self._copies)

    def begin_step(self, running: list[RequestState]) -> None:
        for copy in tuple(self._copies):
            copy.starts_in -= 1
            if copy.number is None and copy.starts_in <= 0:
                copy.number = self._executor.transfer(copy.transfer)
            if copy.number is not None and (ok := self._executor.poll(copy.number)) is not None:
                self._copies.remove(copy)
                copy.finish(ok)

    def shortage(self, state: RequestState, prefix: tuple[int, ...]) -> Exclusion | None:
        """Fetch only with room for the whole prompt, and only once, or it might never start."""
        if self._fetches.get(state) in self._copies:
            return FETCHING
        if why := super().shortage(state, prefix):
            return why
        if state not in self._fetches and (copy := self._fetch(state, prefix)):
            self._fetches[state] = copy
            return FETCHING
        return None

    def publish(self, state: RequestState) -> None:
        """Also store the new blocks. That starts in the next step, and after their batch."""
        first = state.published
        super().publish(state)
        new = [
            at for at in range(first, state.published) if not self._host.find([state.hashes[at]])
        ]
        if new := new[: self._host.free]:
            blocks, hashes = [state.blocks[at] for at in new], [state.hashes[at] for at in new]
            self._copy((self._rank, self.pool), (self._host_name, self._host), blocks, hashes, 1)

    def release(self, state: RequestState) -> None:
        super().release(state)
        self._fetches.pop(state, None)

    def _fetch(self, state: RequestState, prefix: tuple[int, ...]) -> _Copy | None:
        hashes = state.hashes[len(prefix) : (state.length - 1) // self.block_size]
        source: tuple[int | str, BlockPool] = self._host_name, self._host
        wait = 1
        if (peer := state.request.prefill_rank) is not None and not state.output:
            # A copy can follow only its source's batches. Those here that still use the freed
            # blocks must be over by themselves.
            source, wait = (peer, self._pool_of(peer)), self._config.overlap + 2
        if not (found := source[1].find(hashes)):
            return None
        self.pool.hold(prefix)  # Or the room for the rest could be made by evicting its start.
        copy = self._copy(source, (self._rank, self.pool), found, hashes[: len(found)], wait)
        self.pool.release(prefix)
        return copy

    def _copy(
        self,
        source: tuple[int | str, BlockPool],
        destination: tuple[int | str, BlockPool],
        blocks: Sequence[int],
        hashes: Sequence[bytes],
        starts_in: int,
    ) -> _Copy:
        source[1].hold(blocks)
        pairs = zip(blocks, destination[1].allocate(len(blocks)), strict=True)
        transfer = Transfer(source[0], destination[0], pairs, after_batches=True, may_fail=True)
        self._copies.append(_Copy(transfer, source[1], destination[1], hashes, starts_in))
        return self._copies[-1]
