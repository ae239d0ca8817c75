"""The feature `recurrent_state`: some layers keep one state, as Mamba does, and no KV.

A state cannot be cut back to a shorter prefix. So a hit needs a checkpoint at exactly its end, and
a rejected draft needs the state from before it. Most bugs are here, so it is used more often.
"""

from attrs import evolve

from stepcheck.features.caches import CacheSupport
from stepcheck.scenarios.choices import Choices
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config

_ODDS_OF_USE = 0.2
_ODDS_OF_DRAFTS_PAST_A_BLOCK = 0.15
"""No deployment has more drafts than a block holds."""


class _RecurrentState(CacheSupport):
    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def draw_cache(self, choices: Choices, config: Config) -> Cache:
        return Cache(kind=CacheKind.STATE)

    def draw_beside_limits(self, choices: Choices, config: Config) -> Config:
        drafts, size = config.draft_tokens, config.block_size
        if drafts >= size > 1 and not choices.chance(_ODDS_OF_DRAFTS_PAST_A_BLOCK):
            config = evolve(config, draft_tokens=size - 1)
        return super().draw_beside_limits(choices, config)


SUPPORT = _RecurrentState()
