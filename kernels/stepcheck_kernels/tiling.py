"""The size of attention's tiles, for a model and a card. A CUDA graph can keep it.

The query heads that share a KV head go into one dot, as *lanes*: lane `i` of a batch is head
`i % group` of token `i // group`. A *tile* is some lanes of one row, and a *turn* of the kernel's
loop shows it some positions of that row's context.
"""

from functools import cache
from typing import Self

import torch
from attrs import frozen

from stepcheck_kernels.arrays import power_of_two

KIB = 1024
MAX_HEAD_SIZE = 256
MIN_DOT_SIZE = 16
MAX_DECODE_LANES = 32
MAX_LANES = MAX_POSITIONS = 128
TURN_ELEMENTS = 64 * 128
"""Positions times channels, in half precision. With more, a prefill spills registers."""
TILE_ELEMENTS = 128 * 128
"""Lanes times channels: the most sums that eight warps hold beside a turn's scores."""
SPARE_SHARED_BYTES = 6 * KIB
"""What a program needs for its addresses and its reductions."""


@frozen
class Card:
    multiprocessors: int
    shared_bytes: int
    """Of one multiprocessor."""

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """Without a GPU, Triton's interpreter takes the launch that an H100 would."""
        if device.type != "cuda":
            return cls(multiprocessors=132, shared_bytes=228 * KIB)
        found = torch.cuda.get_device_properties(device)
        return cls(found.multi_processor_count, found.shared_memory_per_multiprocessor)


@frozen
class Heads:
    """A model's attention, as far as tiles depend on it."""

    count: int
    kv_count: int
    size: int
    dtype: torch.dtype

    @property
    def group(self) -> int:
        return self.count // self.kv_count

    @property
    def channels(self) -> int:
        """The size, padded to what a dot accepts."""
        return max(MIN_DOT_SIZE, power_of_two(self.size))


@frozen
class Tiling:
    heads: Heads
    lanes: int
    positions: int
    """Of one turn."""
    warps: int
    stages: int
    """A key's address is itself a load, so `2 * n + 1` stages keep `n` turns in flight."""
    programs: int
    """How many of them the card runs at once."""


@cache
def choose_tiling(heads: Heads, longest_row: int, card: Card) -> Tiling:
    """One tiling serves a whole batch, so the row with the most queries decides."""
    if heads.dtype.itemsize > torch.float16.itemsize:
        # IEEE dots bypass the tensor cores, and hold their operands in registers.
        positions = 32 if heads.channels <= 64 else 16
        return Tiling(heads, MIN_DOT_SIZE, positions, 4, 3, programs=2 * card.multiprocessors)
    positions = min(MAX_POSITIONS, TURN_ELEMENTS // heads.channels)
    if longest_row * heads.group <= MAX_DECODE_LANES:
        # Decode is bound by memory, so a multiprocessor takes as many programs as it has room for.
        lanes = max(MIN_DOT_SIZE, power_of_two(longest_row * heads.group))
        resident = max(1, card.shared_bytes // _shared_bytes(heads, lanes, positions))
        return Tiling(heads, lanes, positions, 4, 5, programs=resident * card.multiprocessors)
    # Prefill is bound by arithmetic, so one program takes all the registers of a multiprocessor.
    lanes = min(MAX_LANES, TILE_ELEMENTS // heads.channels)
    while positions > MIN_DOT_SIZE and _shared_bytes(heads, lanes, positions) > card.shared_bytes:
        positions //= 2
    return Tiling(heads, lanes, positions, 8, 5, programs=card.multiprocessors)


def _shared_bytes(heads: Heads, lanes: int, positions: int) -> int:
    """For the queries, and two turns of keys and values. Hopper keeps a third, and has the room."""
    return (lanes + 4 * positions) * heads.channels * heads.dtype.itemsize + SPARE_SHARED_BYTES
