"""The feature `pause`: the client pauses the engine, waits for that to complete, and resumes it.

A pause is most fragile while there is work to wind down, so each falls within some request's life.
Many are followed by a cache reset, as in training, where the point of a pause is new weights.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from attrs import evolve

from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import step_of
from stepcheck.scenarios.hooks import Call, Fields, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import Mutant, Mutation
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.events import Action
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.features.pause import Paused, PauseState, Resumed
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Config, Feature, PauseMode, Step
from stepcheck_spec.scenario import Pause, Scenario, ScriptedRequest

_ODDS_OF_USE = 0.08
"""Low, since a pause starts every other rule's clock again."""
_MOST_PAUSES = 3
_LENGTHS = (0, 1, 2, 5)
_ODDS_OF_A_RESET = 0.5
_MUTATION_WEIGHT = 1
_MAY_PREEMPT = Feature.PREFIX_CACHE, Feature.PRIORITY
"""With either of these, or a tight pool, the clause `drains` is not judged."""


class _Pause(Support):
    strains: ClassVar = {
        "pause": (
            Shape(on={Feature.PAUSE, Feature.OVERLAP, Feature.CACHE_RESET, Feature.ABORT}),
            Shape(on={Feature.PAUSE, Feature.DATA_PARALLEL}),
            Shape(on=Feature.PAUSE, off=_MAY_PREEMPT, pool=Room.AMPLE),
            Shape(on={Feature.PAUSE, Feature.DATA_PARALLEL}, off=_MAY_PREEMPT, pool=Room.AMPLE),
            # Long decodes, so that the ranks drain at different times.
            Shape(
                load=loads.GROWING,
                on={Feature.PAUSE, Feature.DATA_PARALLEL},
                off=_MAY_PREEMPT,
                pool=Room.AMPLE,
            ),
        )
    }

    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def draw_actions(self, stage: Stage, requests: Sequence[ScriptedRequest]) -> Fields:
        choices, may_reset = stage.choices, Feature.CACHE_RESET in stage.features
        pauses: list[Pause] = []

        def draw() -> None:
            request = choices.pick(requests)
            delay = choices.smallish(0, stage.lifetime(request.prompt, request.max_tokens))
            pauses.append(_pause_at(request.arrives + delay, choices, may_reset))

        choices.repeat(1, _MOST_PAUSES, draw)
        return {"pauses": sorted(pauses, key=step_of)}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_pause_about_now, _MUTATION_WEIGHT)]

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        if any(pause.mode is not PauseMode.KEEP for pause in scenario.pauses):
            kept = [evolve(pause, mode=PauseMode.KEEP) for pause in scenario.pauses]
            yield evolve(scenario, pauses=kept)

    def play(self, scenario: Scenario, ledger: Ledger) -> Iterator[Sequence[Call]]:
        for pause in sorted(scenario.pauses, key=step_of):
            state = ledger.amendment(PauseState)
            while ledger.step < pause.at:
                yield []
            yield [Call(Paused, (pause.mode,))]
            if state.mode is None:  # The engine has refused it.
                continue
            while not state.complete:
                yield []
            calls = [Call(CacheReset)] if pause.reset else []
            for _ in range(pause.lasts):
                yield calls
                calls = []
            yield [*calls, Call(Resumed)]

    def acts_like(self, scenario: Scenario) -> Sequence[Feature]:
        return [Feature.ABORT] * any(each.mode is PauseMode.ABORT for each in scenario.pauses)

    def describe_action(self, action: Action) -> str | None:
        if isinstance(action, Paused):
            return f"a pause ({action.mode}) {'began' if action.accepted else 'was refused'}"
        return "the engine was resumed" if isinstance(action, Resumed) else None

    def describe_step(self, step: Step, config: Config) -> str | None:
        if not step.paused_ranks:
            return None
        if len(set(step.paused_ranks)) == config.ranks:
            return "the engine is paused"
        return f"paused so far: rank {', '.join(map(str, step.paused_ranks))}"


def _pause_at(step: int, choices: Choices, may_reset: bool) -> Pause:
    mode, lasts = choices.pick(list(PauseMode)), choices.pick(_LENGTHS)
    return Pause(step, mode, lasts, reset=may_reset and choices.chance(_ODDS_OF_A_RESET))


def _pause_about_now(mutant: Mutant) -> None:
    may_reset = mutant.engine.has(Feature.CACHE_RESET)
    mutant.actions["pauses"] = [_pause_at(mutant.about_now(), mutant.choices, may_reset)]


SUPPORT = _Pause()
