"""The feature `namespace`: a cache salt or a LoRA, across which equal prefixes share no KV.

It keeps prompts from hitting each other's blocks, so it is used less often than most features.
"""

from collections.abc import Sequence

from stepcheck.scenarios.hooks import DrawRequest, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import USUAL_WEIGHT, Mutant, Mutation
from stepcheck_spec.records import Config, Request

_NAMESPACES = (None, "x", "y")


class _Namespace(Support):
    def odds(self, density: float) -> float:
        return density / 2

    def request_drawer(self, stage: Stage) -> DrawRequest:
        return lambda sketch: {"namespace": stage.choices.pick(_NAMESPACES)}

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(_move_someone, USUAL_WEIGHT)]

    def describe_request(self, request: Request, config: Config) -> str | None:
        return None if request.namespace is None else f"namespace {request.namespace}"


def _move_someone(mutant: Mutant) -> None:
    mutant.edit(mutant.someone(), namespace=mutant.choices.pick(_NAMESPACES))


SUPPORT = _Namespace()
