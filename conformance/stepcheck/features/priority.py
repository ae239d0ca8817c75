"""The feature `priority`: the client says which requests are more urgent.

Priorities make an engine preempt a request that it would otherwise have left alone. That happens
most when each arrival outranks those that are running, so half the scenarios are drawn that way.
"""

from collections.abc import Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.records import Config, Request

_SCALES = ((0, 1, 2), (0, 1, 2), (0, 1, 2), (-1, 0, 1), (-2, -1, 0), (-200, 9, 300))
"""Three priorities each, the most urgent first. Some are negative, or too large for a byte."""
_ODDS_OF_EVER_MORE_URGENT = 0.5
_ODDS_OF_SWITCHING_ON = 0.8
_MUTATED_RANGE = (-1, 2)


class _Priority(Support):
    def draw_config(self, choices: Choices) -> Fields:
        return {"priority": True}

    def request_drawer(self, stage: Stage) -> DrawRequest | None:
        if not stage.config.priority:
            return None
        choices = stage.choices
        ever_more_urgent, scale = choices.chance(_ODDS_OF_EVER_MORE_URGENT), choices.pick(_SCALES)

        def draw(sketch: Sketch) -> Fields:
            if ever_more_urgent:
                return {"priority": scale[max(0, len(scale) - 1 - sketch.index)]}
            return {"priority": choices.pick(scale)}

        return draw

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [
            (_reprioritise_someone, USUAL_WEIGHT),
            (_outrank_the_focus, USUAL_WEIGHT),
            (_switch, 1),
        ]

    def describe_request(self, request: Request, config: Config) -> str | None:
        return f"priority {request.priority}" if config.priority else None


def _reprioritise_someone(mutant: Mutant) -> None:
    mutant.configure(priority=True)
    if mutant.config.priority:
        mutant.edit(mutant.someone(), priority=mutant.choices.between(*_MUTATED_RANGE))


def _outrank_the_focus(mutant: Mutant) -> None:
    """Make it the first to be preempted."""
    mutant.configure(priority=True)
    if mutant.config.priority:
        mutant.edit(mutant.focus, priority=1 + max(each.priority for each in mutant.requests))


def _switch(mutant: Mutant) -> None:
    mutant.configure(priority=mutant.choices.chance(_ODDS_OF_SWITCHING_ON))


SUPPORT = _Priority()
