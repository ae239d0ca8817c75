"""Full attention: a row reads every position before it, so a hit needs every block from the first.

The other kinds of attention change only where the reading starts.
"""

from collections.abc import Sequence

from attrs import define

from stepcheck_reference.blocks import BlockPool
from stepcheck_reference.hybrid.manager import Manager
from stepcheck_reference.state import RequestState
from stepcheck_spec.cache_records import Table
from stepcheck_spec.records import Config


@define
class Holding:
    table: tuple[int | None, ...]
    first: int
    """The entries before this are None: they were never needed, or have been given back."""
    published: int


class FullAttention(Manager):
    def __init__(self, config: Config, place: int, pool: BlockPool) -> None:
        super().__init__(config, place, pool)
        self.holdings: dict[RequestState, Holding] = {}

    def first_read(self, start: int) -> int:
        return 0

    def reach(self, end: int) -> int:
        """How far a row that ends here needs addresses."""
        return end

    def needs(self, length: int) -> slice:
        return slice(self.first_read(length) // self.size, length // self.size)

    def cost(self, state: RequestState, length: int) -> int:
        return self._blocks_for(state.length) - length // self.size

    def admit(self, state: RequestState, hit: Sequence[int], length: int) -> None:
        first = self.needs(length).start
        table = (*[None] * first, *hit, *self.pool.allocate(self.cost(state, length)))
        self.holdings[state] = Holding(table, first, published=length // self.size)

    def growth(self, state: RequestState, tokens: int) -> int:
        return max(0, self._blocks_for(state.computed + tokens) - len(self.holdings[state].table))

    def address(self, state: RequestState, own: int, drafts: int) -> Table:
        holding = self.holdings[state]
        if more := self.growth(state, own + drafts):
            holding.table += self.pool.allocate(more)
        return Table(blocks=holding.table)

    def publish(self, state: RequestState) -> None:
        holding = self.holdings[state]
        count = min(state.computed, state.length - self.cache.lookahead) // self.size
        if count > holding.published:
            hashes = self.hashes(state, count)
            for index in range(holding.published, count):
                if (block := holding.table[index]) is not None:
                    self.pool.publish(block, hashes[index])
            holding.published = count

    def release(self, state: RequestState) -> None:
        super().release(state)
        if holding := self.holdings.pop(state, None):
            self.give_back(holding, len(holding.table))

    def give_back(self, holding: Holding, until: int) -> None:
        passed = holding.table[holding.first : until]
        self.pool.release([block for block in passed if block is not None])
        holding.table, holding.first = (*[None] * until, *holding.table[until:]), until

    def _blocks_for(self, end: int) -> int:
        return -(-self.reach(end) // self.size)
