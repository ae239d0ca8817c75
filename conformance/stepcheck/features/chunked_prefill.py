"""The feature `chunked_prefill`: a prompt may be computed over several steps.

Most deployments have it on, so scenarios use it more often than most features. The load chooses a
budget that splits prompts.
"""

from collections.abc import Iterator, Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import with_config
from stepcheck.scenarios.hooks import Fields, Support
from stepcheck.scenarios.mutant import Mutant, Mutation
from stepcheck_spec.scenario import Scenario

_HEAD_START = 0.15
_ODDS_OF_SWITCHING_ON = 0.8


class _ChunkedPrefill(Support):
    def odds(self, density: float) -> float:
        return density + _HEAD_START

    def draw_config(self, choices: Choices) -> Fields:
        return {"chunked_prefill": True}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_switch, 1)]

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        """Merely switching it off would cut the prompts to the budget, so raise that too."""
        config = scenario.config
        if config.chunked_prefill:
            budget = max(config.max_batch_tokens, config.max_model_len)
            yield with_config(scenario, chunked_prefill=False, max_batch_tokens=budget)


def _switch(mutant: Mutant) -> None:
    mutant.configure(chunked_prefill=mutant.choices.chance(_ODDS_OF_SWITCHING_ON))


SUPPORT = _ChunkedPrefill()
