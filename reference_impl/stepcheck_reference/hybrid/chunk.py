"""Local attention: a row reads back only to the last multiple of `span`.

It is a window that moves in jumps. At the edge of a chunk a hit needs no block at all.
"""

from stepcheck_reference.hybrid.window import SlidingWindow


class LocalAttention(SlidingWindow):
    def first_read(self, start: int) -> int:
        assert self.cache.span
        return start - start % self.cache.span
