"""The feature `id_reuse`: a request takes the id of one that has ended, as a client's retry does.

Whatever the engine still keeps under that id then lands on the wrong request. Most is left just
after an abort, with a result in flight, so a retry often comes at once.
"""

from collections.abc import Sequence
from typing import ClassVar

from attrs import evolve

from stepcheck.scenarios.hooks import DrawRequest, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import Mutant, Mutation
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.records import Feature

_ODDS_OF_USE = 0.08
"""Low, since a retry waits for its predecessor, and so relieves every limit."""
_SHARE_OF_RETRIES = 0.4
_ODDS_OF_THE_SAME_PROMPT = 0.5
_MUTATION_WEIGHT = 2


class _IdReuse(Support):
    strains: ClassVar = {
        # The predecessor is aborted with a result in flight, or with a prompt half computed.
        "output": (Shape(on={Feature.ID_REUSE, Feature.ABORT, Feature.OVERLAP}),),
        "batch-shape": (Shape(on={Feature.ID_REUSE, Feature.ABORT, Feature.CHUNKED_PREFILL}),),
    }

    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def request_drawer(self, stage: Stage) -> DrawRequest:
        return lambda sketch: {
            "retry": sketch.index > 0 and stage.choices.chance(_SHARE_OF_RETRIES)
        }

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_give_up_and_retry, _MUTATION_WEIGHT)]


def _give_up_and_retry(mutant: Mutant) -> None:
    choices, place = mutant.choices, mutant.someone()
    old = mutant.requests[place]
    step = max(old.arrives, mutant.about_now())
    if mutant.engine.has(Feature.ABORT):
        mutant.edit(place, aborts=step)
    like = old if choices.chance(_ODDS_OF_THE_SAME_PROMPT) else choices.pick(mutant.requests)
    retry = evolve(like, arrives=step, aborts=None, retry=True, rank=old.rank)
    mutant.requests.insert(place + 1, retry)
    mutant.focus += place < mutant.focus


SUPPORT = _IdReuse()
