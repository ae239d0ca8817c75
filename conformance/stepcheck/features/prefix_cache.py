"""The feature `prefix_cache`: a request starts on the KV that an equal prefix has left.

Most deployments have it on, so scenarios use it more often than most features. With it on, the
generator makes prompts repeat, extend and nearly match each other (see `generators.prompts`).
"""

from collections.abc import Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import Fields, Support
from stepcheck.scenarios.mutant import Mutant, Mutation

_HEAD_START = 0.15
_ODDS_OF_SWITCHING_ON = 0.8


class _PrefixCache(Support):
    def odds(self, density: float) -> float:
        return density + _HEAD_START

    def draw_config(self, choices: Choices) -> Fields:
        return {"prefix_cache": True}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_switch, 1)]


def _switch(mutant: Mutant) -> None:
    mutant.configure(prefix_cache=mutant.choices.chance(_ODDS_OF_SWITCHING_ON))


SUPPORT = _PrefixCache()
