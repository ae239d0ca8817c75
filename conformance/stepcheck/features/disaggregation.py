"""The feature `disaggregation`: some ranks only prefill, and the others fetch the KV from them.

Most requests are routed through a prefill rank. The others go straight to a decoder, and keep it
busy while KV waits to be fetched.
"""

from collections.abc import Collection
from typing import ClassVar

from attrs import evolve

from stepcheck.features.transfers import TransferSupport
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import with_request
from stepcheck.scenarios.hooks import DrawRequest, Fields, Sketch
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.records import Config, Feature, Request
from stepcheck_spec.scenario import Scenario

_PREFILLERS_AND_DECODERS = ((1, 1), (1, 1), (1, 1), (1, 1), (1, 2), (2, 1))
_SHARES_ROUTED = (1.0, 0.7)


class _Disaggregation(TransferSupport):
    strains: ClassVar = {
        "kv-integrity": (Shape(load=loads.PATIENT, seats=Room.TIGHT, on=Feature.DISAGGREGATION),)
    }

    def draw_config(self, choices: Choices) -> Fields:
        prefillers, decoders = choices.pick(_PREFILLERS_AND_DECODERS)
        return {"prefill_ranks": prefillers, "ranks": prefillers + decoders}

    def request_drawer(self, stage: Stage) -> DrawRequest | None:
        choices, config = stage.choices, stage.config
        routed = choices.pick(_SHARES_ROUTED)

        def draw(sketch: Sketch) -> Fields:
            by_way_of = choices.below(config.prefill_ranks) if choices.chance(routed) else None
            rank = choices.between(config.prefill_ranks, config.ranks - 1)
            return {"rank": rank, "prefill_rank": by_way_of}

        return draw if config.prefill_ranks else None

    def mend_config(self, config: Config, declared: Collection[str]) -> Config:
        if config.prefill_ranks >= config.ranks:
            config = evolve(config, prefill_ranks=config.ranks - 1)
        return super().mend_config(config, declared)

    def mend(self, scenario: Scenario, oversize: bool) -> Scenario:
        prefillers = scenario.config.prefill_ranks
        for index, request in enumerate(scenario.requests):
            if request.rank < prefillers:
                scenario = with_request(scenario, index, rank=prefillers)
            if request.prefill_rank is not None and request.prefill_rank >= prefillers:
                scenario = with_request(scenario, index, prefill_rank=0 if prefillers else None)
        return super().mend(scenario, oversize)

    def last_request(self, request: Request, scenario: Scenario) -> Request:
        prefillers = scenario.config.prefill_ranks
        if request.rank >= prefillers:
            return request
        return evolve(request, rank=prefillers, prefill_rank=request.rank)

    def describe_request(self, request: Request, config: Config) -> str | None:
        return None if request.prefill_rank is None else f"prefilled on rank {request.prefill_rank}"


SUPPORT = _Disaggregation()
