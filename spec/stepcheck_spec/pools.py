"""The arithmetic of several caches: which pool each draws on, and how much a request may take."""

from bisect import bisect
from collections import Counter
from math import lcm

from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.records import Config, Step

SHARED = -1
"""The config's own pool. Any other is known by the place of its cache."""

_RUNNING_STATES = 3
"""Beside one for each draft: the state that a row reads, the one that it writes, and a copy."""


class Pools:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.widths = [cache.block_size or config.block_size for cache in config.caches]
        """Each cache's block size."""
        self.homes = [at if cache.num_blocks else SHARED for at, cache in enumerate(config.caches)]
        """Each cache's pool."""
        self.sizes = {
            home: cache.num_blocks or config.num_blocks
            for home, cache in zip(self.homes, config.caches, strict=True)
        }
        self.unit = lcm(*self.widths)
        """Every cache has the edge of a block at each multiple of this."""

    def full_length(self, size: int, behind: int = 0) -> Counter[int]:
        """The blocks in each pool, less those that a row from position `behind` no longer reads."""
        config, drafts = self.config, self.config.draft_tokens
        tokens = size + (config.overlap + 1) * (drafts + 1) + drafts
        needs: Counter[int] = Counter()
        for cache, width, home in zip(config.caches, self.widths, self.homes, strict=True):
            blocks = -(-tokens // width)
            if cache.kind is CacheKind.STATE:
                needs[home] += blocks * config.prefix_cache + drafts + _RUNNING_STATES
            else:
                needs[home] += blocks - min(cache.first_read(behind) // width, blocks)
        return needs

    def longest(self) -> int:
        """The largest size, up to `max_model_len`, whose full length fits every pool."""

        def overflows(size: int) -> bool:
            return any(need > self.sizes[home] for home, need in self.full_length(size).items())

        return bisect(range(1, self.config.max_model_len + 1), False, key=overflows)

    def free(self, step: Step) -> dict[int, tuple[int, ...]]:
        """The counts that a step gives, by pool."""
        own = [home for home in self.sizes if home != SHARED]
        counts = dict(zip(own, step.own_free_blocks, strict=False))
        if SHARED in self.sizes and step.free_blocks is not None:
            counts[SHARED] = step.free_blocks
        return counts

    def name(self, home: int) -> str:
        return "the pool" if home == SHARED else f"the pool of cache {home}"


def all_free(config: Config, step: Step) -> bool:
    """Whether a step shows that no block of any rank is in use."""
    if not config.caches:
        return step.free_blocks == (config.num_blocks,) * config.ranks
    pools = Pools(config)
    return pools.free(step) == {home: (size,) * config.ranks for home, size in pools.sizes.items()}
