"""The feature `soak`: a scenario's requests come forty times over, and the engine is weighed twice.

That is slow, so only the rule's own shapes use it. Their pools are small, because the rule allows
for whatever a pool can fill.
"""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from attrs import evolve

from stepcheck.scenarios import loads
from stepcheck.scenarios.hooks import Call, Fields, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.events import Action
from stepcheck_spec.features.soak import Weighed
from stepcheck_spec.records import TOKEN_IDS, Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_WEIGHED_AFTER = (4, 40)
"""In plays of the script, its own included."""
_WITH_OWN_BOOKS = (Feature.SLIDING_WINDOW, Feature.RECURRENT_STATE, Feature.MEDIA)


class _Soak(Support):
    strains: ClassVar = {
        "no-growth": (
            Shape(load=loads.TINY, pool=Room.TIGHT, on={Feature.SOAK, Feature.ABORT}),
            Shape(load=loads.CONTENDED, on={Feature.SOAK, Feature.PREFIX_CACHE}),
            # Each of these brings books of its own that an engine could forget to close.
            Shape(load=loads.TINY, on={Feature.SOAK, Feature.PREFIX_CACHE, *_WITH_OWN_BOOKS}),
        )
    }

    def odds(self, density: float) -> float:
        return 0

    def draw_actions(self, stage: Stage, requests: Sequence[ScriptedRequest]) -> Fields:
        return {"soak": True}

    def afterwards(self, scenario: Scenario) -> Iterator[Scenario | Call]:
        for play in range(2, max(_WEIGHED_AFTER) + 1) if scenario.soak else ():
            yield Scenario(scenario.config, [_again(each, play) for each in scenario.requests])
            if play in _WEIGHED_AFTER:
                yield Call(Weighed)

    def describe_action(self, action: Action) -> str | None:
        return "the idle engine was weighed" if isinstance(action, Weighed) else None


def _again(request: ScriptedRequest, play: int) -> ScriptedRequest:
    """With another first token, so that no block of it has been seen before."""
    first = TOKEN_IDS[(request.prompt[0] + play) % len(TOKEN_IDS)]
    prompt, media = (first, *request.prompt[1:]), [item for item in request.media if item.offset]
    return evolve(request, id=f"{play:02}:{request.id}", prompt=prompt, media=media)


SUPPORT = _Soak()
