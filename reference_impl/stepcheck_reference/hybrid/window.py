"""A sliding window: a row reads only the last `span` positions.

So a running request gives back the blocks behind its window, and a hit needs only the blocks just
before its end. It may well succeed where the start of the prompt is long gone.
"""

from collections.abc import Sequence

from stepcheck_reference.hybrid.attention import FullAttention
from stepcheck_reference.state import RequestState


class SlidingWindow(FullAttention):
    def first_read(self, start: int) -> int:
        assert self.cache.span
        return max(0, start - self.cache.span + 1)

    def begin_step(self, running: Sequence[RequestState]) -> None:
        """Not when a row is planned: that very batch still reads them, and another might write."""
        for state in running:
            holding, passed = self.holdings[state], self.first_read(state.computed) // self.size
            if passed > holding.first:
                self.give_back(holding, passed)
