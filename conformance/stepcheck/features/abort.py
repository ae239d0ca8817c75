"""The feature `abort`: the client gives up on a request, in whatever state that is.

Leaks hide in the states that an abort seldom meets: between two chunks, preempted, or with a result
in flight. So an abort may come at any step of a request's life.
"""

from collections.abc import Iterator, Sequence

from stepcheck.scenarios.edits import lower, with_request
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.scenario import Scenario

_SHARES_ABORTED = (0.2, 0.5)
_ODDS_OF_ALL = 0.15


class _Abort(Support):
    def request_drawer(self, stage: Stage) -> DrawRequest:
        choices = stage.choices
        share = choices.pick(_SHARES_ABORTED)
        # A client that disconnects takes all its requests with it.
        disconnects = choices.smallish(1, stage.largest) if choices.chance(_ODDS_OF_ALL) else -1

        def draw(sketch: Sketch) -> Fields:
            if sketch.arrives <= disconnects:
                return {"aborts": disconnects}
            if not choices.chance(share):
                return {}
            # A short request is most fragile early on, and a long one is there for its later steps.
            delay = choices.between if sketch.max_tokens > stage.patience else choices.smallish
            lifetime = stage.lifetime(sketch.prompt, sketch.max_tokens)
            return {"aborts": sketch.arrives + delay(0, lifetime)}

        return draw

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_abort_someone, 2 * USUAL_WEIGHT), (_abort_a_whole_rank, USUAL_WEIGHT)]

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        for index, request in enumerate(scenario.requests):
            for step in lower(request.aborts or 0, request.arrives):
                yield with_request(scenario, index, aborts=step)


def _abort_someone(mutant: Mutant) -> None:
    place = mutant.someone()
    mutant.edit(place, aborts=max(mutant.requests[place].arrives, mutant.about_now()))


def _abort_a_whole_rank(mutant: Mutant) -> None:
    """All that has come to it, which leaves its batch in flight with nobody to answer to."""
    step, rank = mutant.about_now(), mutant.requests[mutant.someone()].rank
    for place, request in enumerate(mutant.requests):
        if request.rank == rank and request.arrives <= step:
            mutant.edit(place, aborts=min(step, request.aborts or step))


SUPPORT = _Abort()
