"""`prefix-reuse`, for several caches."""

from collections.abc import Sequence
from typing import ClassVar

from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.pools import Pools
from stepcheck_spec.records import Config
from stepcheck_spec.rules.efficiency import PrefixReuse


class CachesReuse(PrefixReuse):
    """With `caches`"""

    replaces = True
    clauses: ClassVar = {
        "hit": (
            "Its unit is the least common multiple of the block sizes. If any cache is not `full`, "
            "a hit is due only when the served request's whole prompt begins the new one, and only "
            "up to the last unit before that prompt's last token, and one unit less with drafts."
        )
    }

    @classmethod
    def applies(cls, config: Config) -> bool:
        return bool(config.caches)

    @property
    def _unit(self) -> int:
        return Pools(self.run.config).unit

    @property
    def _keeps_only_ends(self) -> bool:
        """A window or a state may be kept only where a prompt ended."""
        return any(cache.kind is not CacheKind.FULL for cache in self.run.config.caches)

    def _left_by(self, tracked: TrackedRequest) -> Sequence[int]:
        if not self._keeps_only_ends:
            return super()._left_by(tracked)
        return [tracked.history.digests[len(tracked.request.prompt) - 1]]

    def _shared(self, tracked: TrackedRequest, cached: dict[int, str]) -> tuple[int, str]:
        if not self._keeps_only_ends:
            return super()._shared(tracked, cached)
        digests = tracked.history.digests
        last = max((at for at, digest in enumerate(digests) if digest in cached), default=0)
        return last // self._unit, cached.get(digests[last], "")
