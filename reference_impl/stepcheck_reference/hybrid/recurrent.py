"""A recurrent state, as in Mamba: one block sums up all the tokens so far.

A state cannot be cut back. So a row with drafts saves the state after each of them, and the next
row reads the one that was accepted. And a hit needs a *checkpoint*: a copy of the state at exactly
its end, taken when some row passed there.
"""

from collections.abc import Sequence

from attrs import define

from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.hybrid.manager import Manager
from stepcheck_reference.state import RequestState
from stepcheck_spec.cache_records import State
from stepcheck_spec.records import Config


@define
class _Holding:
    blocks: tuple[int, ...]
    """The state after its latest row's own tokens, and after each of its drafts."""
    own_end: int | None
    checkpoint: int | None
    """What its first row starts from."""


class RecurrentState(Manager):
    def __init__(self, config: Config, place: int, pool: BlockPool) -> None:
        super().__init__(config, place, pool)
        self._holdings: dict[RequestState, _Holding] = {}
        self._borrowed: list[tuple[int, bytes | None]] = []
        """The checkpoints that the latest batch reads or writes. A new one has its hash."""

    def needs(self, length: int) -> slice:
        return slice(max(0, length // self.size - 1), length // self.size)

    def cost(self, state: RequestState, length: int) -> int:
        return 1 + self.config.draft_tokens

    def admit(self, state: RequestState, hit: Sequence[int], length: int) -> None:
        blocks = self.pool.allocate(self.cost(state, length))
        self._holdings[state] = _Holding(blocks, None, hit[0] if hit else None)
        self._borrowed += [(block, None) for block in hit]

    def address(self, state: RequestState, own: int, drafts: int) -> State:
        holding, start = self._holdings[state], state.computed
        read = holding.checkpoint
        if holding.own_end is not None:
            read = holding.blocks[start - holding.own_end]
        holding.own_end = end = start + own
        running = zip(range(end, end + drafts + 1), holding.blocks, strict=False)
        return State(read=read, writes=[*running, *self._checkpoints(state, start, end)])

    def begin_step(self, running: Sequence[RequestState]) -> None:
        """A row reads its state before any row writes, so only a later batch may hit on one."""
        for block, name in self._borrowed:
            if name:
                self.pool.publish(block, name)
            self.pool.release([block])
        self._borrowed.clear()

    def release(self, state: RequestState) -> None:
        super().release(state)
        if holding := self._holdings.pop(state, None):
            self.pool.release(holding.blocks)

    def _checkpoints(self, state: RequestState, start: int, end: int) -> list[tuple[int, int]]:
        """They take only blocks that are spare, and the latest are the most useful."""
        last = min(end, state.length) // self.size
        first = max(start // self.size, last - self.pool.free)
        if not self.config.prefix_cache or first >= last:
            return []
        blocks = self.pool.allocate(last - first)
        self._borrowed += zip(blocks, self.hashes(state, last)[first:], strict=True)
        return [((index + 1) * self.size, block) for index, block in enumerate(blocks, first)]
