"""The feature `several_stop_tokens`: the engine and each request name further stop tokens.

The typical bug looks at one of them only: the first, the last, or the request's in place of the
engine's. So each list mixes tokens that the model does sample with one that it never does, in any
order.
"""

from collections.abc import Sequence

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch, Support
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.model import VOCABULARY
from stepcheck_spec.records import TOKEN_IDS, Config, Feature, Request
from stepcheck_spec.scenario import Scenario

_ODDS_OF_USE = 0.08
"""Low, since these tokens end requests early, and most other bugs need them to go on."""
_ODDS_FOR_THE_ENGINE, _ODDS_FOR_A_REQUEST = 0.5, 0.6
_NEVER_SAMPLED = TOKEN_IDS[-1]


class _SeveralStopTokens(Support):
    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def draw_config(self, choices: Choices) -> Fields:
        return {"stop_tokens": _two_tokens(choices)} if choices.chance(_ODDS_FOR_THE_ENGINE) else {}

    def request_drawer(self, stage: Stage) -> DrawRequest:
        def draw(sketch: Sketch) -> Fields:
            if not stage.choices.chance(_ODDS_FOR_A_REQUEST):
                return {}
            return {"stop_tokens": _two_tokens(stage.choices)}

        return draw

    def acts_like(self, scenario: Scenario) -> Sequence[Feature]:
        is_used = scenario.config.stop_tokens or any(each.stop_tokens for each in scenario.requests)
        return [Feature.STOP_TOKEN] if is_used else []

    def describe_request(self, request: Request, config: Config) -> str | None:
        further = dict.fromkeys(request.stop_tokens + config.stop_tokens)
        return f"stops at {' or '.join(map(str, further))}" if further else None


def _two_tokens(choices: Choices) -> tuple[int, ...]:
    live = choices.pick(VOCABULARY)
    other = choices.pick([token for token in VOCABULARY if token != live])
    return choices.pick(((_NEVER_SAMPLED, live), (live, _NEVER_SAMPLED), (live, other)))


SUPPORT = _SeveralStopTokens()
