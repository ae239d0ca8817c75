"""Keeps scenarios small for an engine that insists on large limits.

Lengths are drawn up to the largest request that fits. If `fit` has pinned production sizes, that
would be hundreds of requests of a hundred thousand tokens each. So nearly all scenarios then keep
to the size that was meant. A few reach for the real limits, with a few requests and short outputs.
"""

from attrs import evolve

from stepcheck.scenarios.load import Stage
from stepcheck_spec.records import Feature

_ALWAYS_AFFORDABLE, _TIMES_WHAT_WAS_MEANT = 256, 4
_TOKENS_FOR_EACH_SCENARIO = 4000
"""On average. The larger the real limit, the more seldom a scenario reaches for it."""
_MOST_OFTEN = 0.25
_MOST_CHUNKS, _MOST_REQUESTS = 64, 4


def within_means(stage: Stage, meant: int) -> Stage:
    if stage.largest <= max(_ALWAYS_AFFORDABLE, _TIMES_WHAT_WAS_MEANT * meant):
        return stage
    odds = min(_MOST_OFTEN, _TOKENS_FOR_EACH_SCENARIO / stage.largest)
    if stage.largest <= _MOST_CHUNKS * stage.config.max_batch_tokens and stage.choices.chance(odds):
        return evolve(stage, most_requests=_MOST_REQUESTS, longest_output=meant)
    features = [feature for feature in stage.features if feature is not Feature.OVERSIZE]
    return evolve(stage, largest=max(2, meant), features=features)
