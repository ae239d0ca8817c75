"""The feature `oversize`: the engine ends a request that can never fit.

It has no field. A scenario uses it by having such a request, which `generators.requests` writes
along with every other length. A refused request strains nothing else, so it is used less often.
"""

from stepcheck.scenarios.hooks import Support


class _Oversize(Support):
    def odds(self, density: float) -> float:
        return density / 2


SUPPORT = _Oversize()
