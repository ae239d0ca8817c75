"""The feature `cache_reset`: the client asks the engine to forget all KV.

Most engines agree only while they are idle, and a stale block shows only if a request comes after.
So half the resets fall in the lull before an arrival, and the others at any time.
"""

from collections.abc import Iterator, Sequence

from stepcheck.scenarios.hooks import Call, Fields, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.events import Action
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_STEPS_AFTER_THE_LAST_ARRIVAL = 8
_STEPS_FOR_EACH_FURTHER_RESET = 16
_LONGEST_DELAY = 8
"""After a moment, for an engine that must first come to rest."""


class _CacheReset(Support):
    def odds(self, density: float) -> float:
        return density / 2

    def draw_actions(self, stage: Stage, requests: Sequence[ScriptedRequest]) -> Fields:
        choices, horizon = stage.choices, requests[-1].arrives + _STEPS_AFTER_THE_LAST_ARRIVAL
        steps: set[int] = set()

        def draw() -> None:
            steps.add(
                choices.pick((choices.between(1, horizon), choices.pick(requests).arrives - 1))
            )

        choices.repeat(1, 2 + horizon // _STEPS_FOR_EACH_FURTHER_RESET, draw)
        return {"cache_resets": sorted(step for step in steps if step >= 0)}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_reset_about_now, USUAL_WEIGHT)]

    def play(self, scenario: Scenario, ledger: Ledger) -> Iterator[Sequence[Call]]:
        steps = set(scenario.cache_resets)
        for step in range(max(steps, default=-1) + 1):
            yield [Call(CacheReset)] if step in steps else []

    def describe_action(self, action: Action) -> str | None:
        if not isinstance(action, CacheReset):
            return None
        return "the cache was reset" if action.voided else "a cache reset was refused"


def _reset_about_now(mutant: Mutant) -> None:
    delay = mutant.choices.pick((0, 0, mutant.choices.below(_LONGEST_DELAY)))
    mutant.actions["cache_resets"] = [mutant.about_now() + delay]


SUPPORT = _CacheReset()
