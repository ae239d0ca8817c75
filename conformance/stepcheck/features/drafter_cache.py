"""The feature `drafter_cache`: a drafter such as EAGLE keeps KV, which depends on the next token.

It mostly shares a table with the model's own layers, and sometimes has a cache to itself.
"""

from collections.abc import Collection
from typing import ClassVar

from attrs import evolve

from stepcheck.features.caches import CacheSupport, with_caches
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import without
from stepcheck.scenarios.hooks import Fields
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config, Feature

_DRAFTS = (1, 2, 2, 3)
_ODDS_OF_SHARING = 0.7


class _DrafterCache(CacheSupport):
    strains: ClassVar = {
        "draft-kv": (Shape(load=loads.REPEATED, on={Feature.DRAFTER_CACHE, Feature.PREFIX_CACHE}),)
    }

    def draw_config(self, choices: Choices) -> Fields:
        return {"draft_tokens": choices.pick(_DRAFTS)}

    def draw_cache(self, choices: Choices, config: Config) -> Cache:
        return Cache(lookahead=1)

    def draw_beside_limits(self, choices: Choices, config: Config) -> Config:
        caches = list(config.caches or [Cache()])
        hosts = [at for at, cache in enumerate(caches) if cache.kind is not CacheKind.STATE]
        if not (hosts and choices.chance(_ODDS_OF_SHARING)):
            return super().draw_beside_limits(choices, config)
        host = choices.pick(hosts)
        caches[host] = evolve(caches[host], lookahead=1)
        return with_caches(config, caches, choices)

    def mend_config(self, config: Config, declared: Collection[str]) -> Config:
        if config.caches and not config.draft_tokens:
            return without(config, Feature.DRAFTER_CACHE)
        return config


SUPPORT = _DrafterCache()
