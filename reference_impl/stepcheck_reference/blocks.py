"""The pool of KV blocks. It knows blocks and hashes, not requests."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import takewhile


class BlockPool:
    """Each block is held (it has references), evictable (it has only a hash), or empty."""

    def __init__(self, num_blocks: int, first_id: int = 0) -> None:
        self._references = [0] * (first_id + num_blocks)
        self._empty = list(reversed(range(first_id, first_id + num_blocks)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._block_of: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self, count: int) -> tuple[int, ...]:
        """Take `count` free blocks, and evict only when no empty one is left."""
        blocks = tuple(self._empty.pop() if self._empty else self._evict() for _ in range(count))
        self.hold(blocks)
        return blocks

    def hold(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._references[block] += 1
            self._evictable.pop(block, None)

    def release(self, blocks: Sequence[int]) -> None:
        """Let go of a table. Its tail is evicted first, being of no use without its head."""
        for block in reversed(blocks):
            self._references[block] -= 1
            if self._references[block]:
                continue
            if block in self._hash_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)

    def publish(self, block: int, block_hash: bytes) -> None:
        """Make a whole block findable, unless another already holds the same KV."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def find(self, hashes: Iterable[bytes]) -> tuple[int, ...]:
        """The blocks that hold these hashes, up to the first miss."""
        return tuple(self._block_of[hit] for hit in takewhile(self._block_of.__contains__, hashes))

    def find_each(self, hashes: Iterable[bytes]) -> list[int | None]:
        return list(map(self._block_of.get, hashes))

    def count_evictable(self, blocks: Iterable[int]) -> int:
        return sum(block in self._evictable for block in blocks)

    def _evict(self) -> int:
        block, _ = self._evictable.popitem(last=False)
        del self._block_of[self._hash_of.pop(block)]
        return block
