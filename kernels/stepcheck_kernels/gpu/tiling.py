"""How attention is cut into programs. It depends on shapes alone, so a CUDA graph can keep it."""

import torch
import triton
from attrs import frozen
from torch import Tensor

from stepcheck_kernels.ragged import RaggedBatch

MAX_HEAD_SIZE = 256
MIN_DOT_SIZE = 16
MIN_SPLIT_LENGTH = 256
"""With fewer positions than this, a split saves less time than the merge costs."""
MAX_SPLITS = 64
H100_MULTIPROCESSORS = 132


@frozen
class Tiling:
    lanes: int
    """Pairs of a token and a query head in one program, all of one row and one KV head."""
    positions: int
    """Keys that one turn of the loop reads."""
    channels: int
    """The head size, padded to what a dot accepts."""
    tile_per_row: bool
    """Every row fits in one tile, so a program need not search for its row."""
    tiles: int
    splits: int
    stages: int


def choose_tiling(queries: Tensor, kv_heads: int, batch: RaggedBatch) -> Tiling:
    tokens, heads, head_size = queries.shape
    if head_size > MAX_HEAD_SIZE:
        raise ValueError(f"the head size is {head_size}; the limit on CUDA is {MAX_HEAD_SIZE}")
    rows, width = batch.block_tables.shape
    group = heads // kv_heads
    channels = max(MIN_DOT_SIZE, triton.next_power_of_2(head_size))
    row_lanes = batch.max_query_length * group

    if queries.dtype == torch.float32:
        # IEEE dots bypass the tensor cores and hold their operands in registers.
        lanes, positions, stages = 16, 32 if channels <= 64 else 16, 3
    elif row_lanes <= 16:
        # Decode is bound by memory. A key's address is itself a load, which halves the pipeline's
        # depth: five stages keep two tiles of keys and of values in flight, 16 KiB each at most.
        lanes, positions, stages = 16, min(128, 8192 // channels), 5
    else:
        # Prefill is bound by arithmetic, and Hopper's wgmma takes 64 lanes.
        lanes, positions, stages = 64 if channels <= 128 else 16, 64 if channels <= 64 else 32, 3

    tile_per_row = row_lanes <= lanes
    tiles = rows if tile_per_row else tokens * group // lanes + rows
    # Fill one wave and no more. Three decode programs fit in a multiprocessor's shared memory.
    wave = _multiprocessors(queries.device) * (3 if lanes == 16 else 1)
    splits = min(
        wave // (tiles * kv_heads),
        triton.cdiv(width * batch.block_size, MIN_SPLIT_LENGTH),
        MAX_SPLITS,
    )
    return Tiling(lanes, positions, channels, tile_per_row, tiles, max(1, splits), stages)


def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":
        return H100_MULTIPROCESSORS  # Triton's interpreter takes the launch that an H100 would.
    count: int = torch.cuda.get_device_properties(device).multi_processor_count
    return count
