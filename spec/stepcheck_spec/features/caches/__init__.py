"""The features `sliding_window`, `local_attention`, `recurrent_state` and `drafter_cache`.

They differ only in which positions a row reads, so they share their rules. `addresses` says where a
row reads and writes, `memory` shadows the blocks, and the other modules amend a rule each. All of
it applies only to a config that has `caches`.
"""

from collections.abc import Iterator

from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.facts import TrackedRequest
from stepcheck_spec.features.caches.capacity import CachesCapacity
from stepcheck_spec.features.caches.kv import CachesIntegrity, DraftKv
from stepcheck_spec.features.caches.release import CachesReclaim, WindowRelease
from stepcheck_spec.features.caches.reuse import CachesReuse
from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.ledger import Amendment, Ledger
from stepcheck_spec.pools import Pools
from stepcheck_spec.scenario import Scenario

_MOST_CACHES = 16
_LIMITS = {"block_size": 65_536, "num_blocks": 5_000_000}


class _Caches(Amendment):
    """Other rules ask whether "the pool" is ample. So a request counts by its tightest pool."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        config = ledger.config
        self._pools = Pools(config) if config.caches else None
        if config.prefix_cache and any(each.kind is CacheKind.STATE for each in config.caches):
            ledger.splits_prompts = True  # A checkpoint is taken at the end of a row.

    def on_submit(self, tracked: TrackedRequest) -> None:
        if pools := self._pools:
            needs = pools.full_length(len(tracked.request.prompt) + tracked.request.max_tokens)
            scale = pools.config.num_blocks
            shares = (-(-need * scale // pools.sizes[home]) for home, need in needs.items())
            tracked.full_blocks = max(tracked.full_blocks, *shares)


def _problems(scenario: Scenario) -> Iterator[str]:
    config = scenario.config
    if len(config.caches) > _MOST_CACHES:
        yield f"config.caches: the limit is {_MOST_CACHES}"
    for at, cache in enumerate(config.caches):
        if cache.lookahead and not config.draft_tokens:
            yield f"config.caches[{at}].lookahead: a drafter needs config.draft_tokens above 0"
        for name, limit in _LIMITS.items():
            if (getattr(cache, name) or 0) > limit:
                yield f"config.caches[{at}].{name}: the limit is {limit:,}"


MEANING = Meaning(
    amendment=_Caches,
    amended_rules=(CachesCapacity, CachesIntegrity, CachesReclaim, CachesReuse),
    policy_rules=(DraftKv, WindowRelease),
    problems=_problems,
)
