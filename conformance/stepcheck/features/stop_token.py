"""The feature `stop_token`: a request ends when the model samples a token that it has named.

The model's answers are known in advance. So a stop token is not guessed: it is one that the model
will sample soon, which may be among drafts or with a batch in flight.
"""

from collections.abc import Sequence

from stepcheck.scenarios import model
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.records import Config, Request

_SHARE_THAT_STOP = 0.5
_LATEST_WHEN_DRAWN, _LATEST_WHEN_MUTATED = 8, 16
"""How far into its output a request's stop token is taken from."""


class _StopToken(Support):
    def request_drawer(self, stage: Stage) -> DrawRequest:
        def draw(sketch: Sketch) -> Fields:
            if not stage.choices.chance(_SHARE_THAT_STOP):
                return {}
            # One past `max_tokens` is a stop that comes just too late.
            ahead = stage.choices.between(1, min(sketch.max_tokens + 1, _LATEST_WHEN_DRAWN))
            namespace, media = sketch.fields.get("namespace"), sketch.fields.get("media", ())
            answer = model.continuation(namespace, sketch.prompt, ahead, media)
            return {"stop_token": answer[-1]}

        return draw

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_stop_someone, USUAL_WEIGHT)]

    def describe_request(self, request: Request, config: Config) -> str | None:
        return None if request.stop_token is None else f"stop token {request.stop_token}"


def _stop_someone(mutant: Mutant) -> None:
    place = mutant.someone()
    request = mutant.requests[place]
    ahead = mutant.choices.between(1, min(request.max_tokens, _LATEST_WHEN_MUTATED))
    answer = model.continuation(request.namespace, request.prompt, ahead, request.media)
    mutant.edit(place, stop_token=answer[-1])


SUPPORT = _StopToken()
