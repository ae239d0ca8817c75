"""Paged attention with an online softmax, in one launch, reading the cache in place.

A program takes one item of the work list (see `work`) for one KV head. If the item is only a part
of its tile's context, the program stores what it has, and counts itself in. The last part to arrive
merges them all, always in the same order. No program waits for another.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from stepcheck_kernels.ragged import RaggedBatch
from stepcheck_kernels.tiling import MAX_HEAD_SIZE, MIN_DOT_SIZE, Heads
from stepcheck_kernels.work import FIELDS, most_parts

NO_SCORE = tl.constexpr(-1e30)
"""The peak of a lane that has seen no key. It is finite, because `-inf - -inf` is NaN."""
ITEM_SIZE = tl.constexpr(len(FIELDS))
MERGE_UNROLL = 4
"""A decode may have dozens of small parts. Unrolled, the merge waits for several loads at once."""


def paged_attention(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, batch: RaggedBatch, scale: float
) -> Tensor:
    heads = Heads(queries.shape[1], key_cache.shape[1], queries.shape[2], queries.dtype)
    if heads.size > MAX_HEAD_SIZE:
        raise ValueError(f"the head size is {heads.size}; the limit on CUDA is {MAX_HEAD_SIZE}")
    output = queries.new_empty(queries.shape)
    if not len(queries):
        return output
    work = batch.work(heads)
    tiling = work.tiling
    part_lanes = most_parts(tiling) * heads.kv_count * tiling.lanes
    _attend[(len(work.items) * heads.kv_count,)](
        output,
        queries,
        queries.stride(),
        key_cache,
        value_cache,
        batch.block_tables,
        batch.block_tables.stride(0),
        work.items,
        work.arrivals,
        queries.new_empty((part_lanes, heads.channels), dtype=torch.float32),
        queries.new_empty((part_lanes,), dtype=torch.float32),
        scale * math.log2(math.e),
        WINDOW=batch.window,
        KV_HEADS=heads.kv_count,
        GROUP=heads.group,
        HEAD_SIZE=heads.size,
        BLOCK_SIZE=batch.block_size,
        LANES=tiling.lanes,
        POSITIONS=tiling.positions,
        CHANNELS=heads.channels,
        UNROLL=MERGE_UNROLL if tiling.lanes == MIN_DOT_SIZE else 1,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    output: tl.tensor,
    queries: tl.tensor,
    query_strides: tl.tuple,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    block_tables: tl.tensor,
    table_stride: tl.tensor,
    items: tl.tensor,
    arrivals: tl.tensor,
    part_outputs: tl.tensor,
    part_log_totals: tl.tensor,
    log2_scale: tl.tensor,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    LANES: tl.constexpr,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    # KV heads are neighbours in memory, so their programs are neighbours in the launch.
    item, kv_head = items + tl.program_id(0) // KV_HEADS * ITEM_SIZE, tl.program_id(0) % KV_HEADS
    line, first_lane, end_lane = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    shift, start, end = tl.load(item + 3), tl.load(item + 4), tl.load(item + 5)
    if first_lane == end_lane:
        return

    lane = first_lane + tl.arange(0, LANES)
    token, head = (lane // GROUP).to(tl.int64), kv_head * GROUP + lane % GROUP
    channel = tl.arange(0, CHANNELS)[None, :]
    real = (lane < end_lane)[:, None] & (channel < HEAD_SIZE)
    queries += (token * query_strides[0] + head * query_strides[1])[:, None]
    query = tl.load(queries + channel * query_strides[2], real, other=0.0)
    table = block_tables + line.to(tl.int64) * table_stride
    earliest, latest = first_lane // GROUP + shift, (end_lane - 1) // GROUP + shift

    peak = tl.full([LANES], NO_SCORE, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    weighted = tl.zeros([LANES, CHANNELS], tl.float32)
    for first in range(start, end, POSITIONS):
        position = first + tl.arange(0, POSITIONS)
        block = tl.load(table + position // BLOCK_SIZE, position < end, other=0)
        slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
        offset = (slot[:, None] * KV_HEADS + kv_head) * HEAD_SIZE + channel
        written = (position < end)[:, None] & (channel < HEAD_SIZE)
        key = tl.load(key_cache + offset, written, other=0.0)
        value = tl.load(value_cache + offset, written, other=0.0)

        # Only a turn on the diagonal, or on the window's far edge, hides anything from any lane.
        on_edge = first + POSITIONS - 1 > earliest
        if WINDOW is not None:
            on_edge |= first <= latest - WINDOW
        score = tl.zeros([LANES, POSITIONS], tl.float32)
        if on_edge:
            score = _mask(lane // GROUP + shift - first, WINDOW, POSITIONS)
        # The mask comes first: with a branch between the dots, Triton lays them out differently.
        score = tl.dot(query, tl.trans(key), score, input_precision="ieee")
        new_peak = tl.maximum(peak, tl.max(score, 1) * log2_scale)
        decay = tl.exp2(peak - new_peak)
        weight = tl.exp2(score * log2_scale - new_peak[:, None])
        total = total * decay + tl.sum(weight, 1)
        weighted *= decay[:, None]
        weighted = tl.dot(weight.to(value.dtype), value, weighted, input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)
    attended = weighted * (1 / total)[:, None]
    output += ((token * KV_HEADS * GROUP + head) * HEAD_SIZE)[:, None] + channel
    part, first_part, parts = tl.load(item + 6), tl.load(item + 7), tl.load(item + 8)
    if parts == 1:
        tl.store(output, attended, real)
        return

    # From here on, both point at this program's lanes of part 0.
    own = kv_head * LANES + tl.arange(0, LANES)
    part_log_totals += own
    part_outputs += own[:, None] * CHANNELS + channel
    tl.store(part_log_totals + part * KV_HEADS * LANES, peak + tl.log2(total))
    tl.store(part_outputs + part * KV_HEADS * LANES * CHANNELS, attended, real)
    # One thread counts for the whole program, so the stores of all its threads must come first.
    tl.debug_barrier()
    arrivals += first_part * KV_HEADS + kv_head
    if tl.atomic_add(arrivals, 1, sem="acq_rel", scope="gpu") == parts - 1:
        tl.store(arrivals, 0)
        merged = _merge(
            part_outputs,
            part_log_totals,
            real,
            first_part,
            parts,
            KV_HEADS,
            LANES,
            CHANNELS,
            UNROLL,
        )
        tl.store(output, merged, real)


@triton.jit
def _mask(own_column: tl.tensor, WINDOW: tl.constexpr, POSITIONS: tl.constexpr) -> tl.tensor:
    """To add to the scores. `own_column` is where each lane's own position would be in them."""
    column = tl.arange(0, POSITIONS)[None, :]
    visible = column <= own_column[:, None]
    if WINDOW is not None:
        visible &= column > own_column[:, None] - WINDOW
    return tl.where(visible, 0.0, -float("inf"))


@triton.jit
def _merge(
    outputs: tl.tensor,
    log_totals: tl.tensor,
    real: tl.tensor,
    first_part: tl.tensor,
    parts: tl.tensor,
    KV_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> tl.tensor:
    """Weigh each part by its share of the softmax's total.

    Other multiprocessors wrote the parts, so the loads bypass this one's own cache (`.cg`).
    """
    peak = tl.full([LANES], NO_SCORE, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    merged = tl.zeros([LANES, CHANNELS], tl.float32)
    for part in tl.range(first_part, first_part + parts, num_stages=1, loop_unroll_factor=UNROLL):
        lanes = part * KV_HEADS * LANES
        log_total = tl.load(log_totals + lanes, cache_modifier=".cg")
        attended = tl.load(outputs + lanes * CHANNELS, real, other=0.0, cache_modifier=".cg")
        new_peak = tl.maximum(peak, log_total)
        decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_total - new_peak)
        total = total * decay + weight
        merged = merged * decay[:, None] + attended * weight[:, None]
        peak = new_peak
    return merged * (1 / total)[:, None]
