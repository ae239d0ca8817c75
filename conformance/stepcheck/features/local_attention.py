"""The feature `local_attention`: some layers read only back to the last multiple of `span`."""

from stepcheck.features.caches import CacheSupport, span_for
from stepcheck.scenarios.choices import Choices
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config


class _LocalAttention(CacheSupport):
    def draw_cache(self, choices: Choices, config: Config) -> Cache:
        return Cache(kind=CacheKind.CHUNK, span=span_for(choices, config))


SUPPORT = _LocalAttention()
