"""The feature `data_parallel`: ranks have their own requests, and move in lockstep.

Ranks disagree when their work differs. So some scenarios are lopsided, and send most requests to
one rank while the others idle. Spreading requests also relieves each pool, so it is used less
often.
"""

from collections.abc import Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.records import Config, Request

_RANKS = (2, 2, 2, 3, 4)
_LOPSIDEDNESS = (0.0, 0.3, 0.9)
_ODDS_OF_A_NEW_COUNT = 0.3


class _DataParallel(Support):
    def odds(self, density: float) -> float:
        return density / 2

    def draw_config(self, choices: Choices) -> Fields:
        return {"ranks": choices.pick(_RANKS)}

    def request_drawer(self, stage: Stage) -> DrawRequest:
        choices = stage.choices
        lopsidedness = choices.pick(_LOPSIDEDNESS)

        def draw(sketch: Sketch) -> Fields:
            rank = choices.between(0, stage.config.ranks - 1)
            if rank and choices.chance(lopsidedness):
                rank = sketch.kin.rank if sketch.kin else 0
            return {"rank": rank}

        return draw

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_move_someone, USUAL_WEIGHT)]

    def describe_request(self, request: Request, config: Config) -> str | None:
        return f"on rank {request.rank}" if config.ranks > 1 else None


def _move_someone(mutant: Mutant) -> None:
    choices = mutant.choices
    if mutant.config.ranks == 1 or choices.chance(_ODDS_OF_A_NEW_COUNT):
        mutant.configure(ranks=choices.between(1, max(_RANKS)))
    mutant.edit(mutant.someone(), rank=choices.below(mutant.config.ranks))


SUPPORT = _DataParallel()
