"""The feature `overlap`: a batch is launched before an earlier one's result is applied.

The engine then plans on tokens that it has not seen, and may run a request that has already ended.
"""

from collections.abc import Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import Fields, Support
from stepcheck.scenarios.mutant import Mutant, Mutation

_DEPTHS = (1, 1, 1, 2, 3)


class _Overlap(Support):
    def draw_config(self, choices: Choices) -> Fields:
        return {"overlap": choices.pick(_DEPTHS)}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_change_depth, 1)]


def _change_depth(mutant: Mutant) -> None:
    mutant.configure(overlap=mutant.choices.between(0, max(_DEPTHS)))


SUPPORT = _Overlap()
