"""Paged attention with an online softmax, reading the cache in place.

The query heads that share a KV head are packed into one dot, as *lanes*: lane `i` of a row is head
`i % group` of token `i // group`. So a decode reads each key once, whatever the group's size. When
that makes too few programs to fill the GPU, each context is split and a second kernel merges the
parts.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepcheck_kernels.gpu.tiling import choose_tiling
from stepcheck_kernels.ragged import RaggedBatch

NO_SCORE = tl.constexpr(-1e30)
"""The peak of a lane that has seen no key. It is finite, because `-inf - -inf` is NaN."""


def paged_attention(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, batch: RaggedBatch, scale: float
) -> Tensor:
    tokens, heads, head_size = queries.shape
    kv_heads = key_cache.shape[1]
    output = queries.new_empty(queries.shape)
    if not tokens:
        return output
    tiling = choose_tiling(queries, kv_heads, batch)
    parts, log_totals = output, None
    if tiling.splits > 1:
        parts = queries.new_empty((tokens, heads, tiling.splits, head_size), dtype=torch.float32)
        log_totals = parts.new_empty((tokens, heads, tiling.splits))

    _attend[tiling.tiles * kv_heads, tiling.splits](
        parts,
        log_totals,
        queries,
        queries.stride(),
        key_cache,
        value_cache,
        batch.query_starts,
        batch.context_lengths,
        batch.block_tables,
        batch.block_tables.stride(0),
        len(batch.context_lengths),
        scale * math.log2(math.e),
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        HEAD_SIZE=head_size,
        BLOCK_SIZE=batch.block_size,
        LANES=tiling.lanes,
        POSITIONS=tiling.positions,
        CHANNELS=tiling.channels,
        TILE_PER_ROW=tiling.tile_per_row,
        num_stages=tiling.stages,
    )
    if tiling.splits > 1:
        _merge[(tokens * heads,)](
            output,
            parts,
            log_totals,
            tiling.splits,
            HEAD_SIZE=head_size,
            CHANNELS=tiling.channels,
            PADDED_SPLITS=max(8, triton.next_power_of_2(tiling.splits)),
        )
    return output


@triton.jit(do_not_specialize=["table_stride", "rows"])
def _attend(
    parts: tl.tensor,
    log_totals: tl.tensor,
    queries: tl.tensor,
    query_strides: tl.tuple,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    rows: tl.tensor,
    log2_scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_PER_ROW: tl.constexpr,
) -> None:
    """One program per tile of lanes, KV head and split."""
    # KV heads are neighbours in memory, so their programs are neighbours in the launch.
    tile, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    if TILE_PER_ROW:
        row, first_lane = tile, 0
    else:
        row = _find_row(query_starts, rows, tile, GROUP, LANES)
        first_lane = (tile - _first_tile(query_starts, row, GROUP, LANES)) * LANES
    first_token = tl.load(query_starts + row)
    query_length = tl.load(query_starts + row + 1) - first_token
    context_length = tl.load(context_lengths + row)
    if first_lane >= query_length * GROUP:
        return

    lane = first_lane + tl.arange(0, LANES)
    token = (first_token + lane // GROUP).to(tl.int64)
    head = kv_head * GROUP + lane % GROUP
    channel = tl.arange(0, CHANNELS)[None, :]
    real_lane = lane < query_length * GROUP
    real = real_lane[:, None] & (channel < HEAD_SIZE)
    queries += (token * query_strides[0] + head * query_strides[1])[:, None]
    query = tl.load(queries + channel * query_strides[2], real, other=0.0)

    past = context_length - query_length
    query_position = past + lane // GROUP
    visible = tl.minimum(context_length, past + (first_lane + LANES - 1) // GROUP + 1)
    share = tl.cdiv(tl.maximum(visible, 0), splits * POSITIONS) * POSITIONS
    end = tl.minimum(visible, (split + 1) * share)
    table = block_tables + row.to(tl.int64) * table_stride

    peak = tl.full([LANES], NO_SCORE, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    weighted = tl.zeros([LANES, CHANNELS], tl.float32)
    for start in range(split * share, end, POSITIONS):
        position = start + tl.arange(0, POSITIONS)
        block = tl.load(table + position // BLOCK_SIZE, position < end, other=0)
        slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        offset = (slot[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + channel
        written = (position < end)[:, None] & (channel < HEAD_SIZE)
        key = tl.load(key_cache + offset, written, other=0.0)
        value = tl.load(value_cache + offset, written, other=0.0)

        score = tl.dot(query, tl.trans(key), input_precision="ieee") * log2_scale
        score = tl.where(position[None, :] <= query_position[:, None], score, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(score, 1))
        decay = tl.exp2(peak - new_peak)
        weight = tl.exp2(score - new_peak[:, None])
        total = total * decay + tl.sum(weight, 1)
        weighted *= decay[:, None]
        weighted = tl.dot(weight.to(value.dtype), value, weighted, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    part = (token * (KV_HEADS * GROUP) + head) * splits + split
    tl.store(parts + part[:, None] * HEAD_SIZE + channel, weighted / total[:, None], real)
    if log_totals is not None:
        tl.store(log_totals + part, peak + tl.log2(total), real_lane)


@triton.jit
def _first_tile(
    query_starts: tl.tensor, row: tl.tensor, GROUP: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """One spare tile per row covers its rounding, so no running sum of tiles is needed."""
    return tl.load(query_starts + row) * GROUP // LANES + row


@triton.jit
def _find_row(
    query_starts: tl.tensor,
    rows: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Bisect for the last row that starts at or before `tile`."""
    low, high = tl.zeros_like(rows), rows
    while high - low > 1:
        middle = (low + high) // 2
        started = _first_tile(query_starts, middle, GROUP, LANES) <= tile
        low, high = tl.where(started, middle, low), tl.where(started, high, middle)
    return low


@triton.jit(do_not_specialize=["splits"])
def _merge(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDED_SPLITS: tl.constexpr,
) -> None:
    """One program per token and head: weigh each part by its share of the softmax's total."""
    lane = tl.program_id(0).to(tl.int64)
    split, channel = tl.arange(0, PADDED_SPLITS), tl.arange(0, CHANNELS)
    part = lane * splits + split
    log_total = tl.load(log_totals + part, split < splits, other=-float("inf"))
    real = (split < splits)[:, None] & (channel < HEAD_SIZE)[None, :]
    attended = tl.load(parts + part[:, None] * HEAD_SIZE + channel[None, :], real, other=0.0)
    weight = tl.exp2(log_total - tl.max(log_total, 0))
    merged = tl.sum(attended * weight[:, None], 0) / tl.sum(weight, 0)
    tl.store(output + lane * HEAD_SIZE + channel, merged, channel < HEAD_SIZE)
