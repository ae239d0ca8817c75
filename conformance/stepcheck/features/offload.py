"""The feature `offload`: each rank has a second tier, to which KV goes and from which it returns.

KV returns only for a prompt that comes again after the pool has lost it. The tier is sometimes
ample, and sometimes so small that it evicts while it is being read.
"""

from typing import ClassVar

from attrs import evolve

from stepcheck.features.transfers import TransferSupport
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.records import Config, Feature

_MOST_POOLS = 4


class _Offload(TransferSupport):
    strains: ClassVar = {
        "kv-integrity": (
            Shape(load=loads.RETURNING, pool=Room.TIGHT, on=Feature.OFFLOAD),
            Shape(load=loads.RETURNING, pool=Room.TIGHT, on={Feature.OFFLOAD, Feature.CACHE_RESET}),
        )
    }

    def draw_beside_limits(self, choices: Choices, config: Config) -> Config:
        blocks = -(-config.max_model_len // config.block_size)
        tight, ample = choices.between(1, 2 * blocks), _MOST_POOLS * max(blocks, config.num_blocks)
        return evolve(config, host_blocks=choices.pick((ample, tight)))


SUPPORT = _Offload()
