"""Which blocks the model runner reads, writes and copies for a Mamba layer.

A request's running state is in one *column* of its table, and the states after its drafts are in
the next ones. With prefix caching the column follows the position, so the state is copied onward
before a row that reaches a new block, and back after one whose accepted drafts crossed an edge.
This restates `mamba_hybrid.py` and the kernels of `mamba_utils.py`, which need a GPU.
"""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from stepcheck_adapters.vllm.layers import checkpoint_alignment
from stepcheck_adapters.vllm.request_state import RequestState
from stepcheck_spec.cache_records import State
from stepcheck_spec.records import Config, Row

NOTHING = -1
"""A block that is never written, so that a copy from it erases."""


def block_at(table: Sequence[int], column: int) -> int | None:
    """Block 0 is the null block, and the kernels skip it."""
    return (table[column] or None) if 0 <= column < len(table) else None


def move_before(row: Row, request: RequestState, width: int) -> tuple[int, int] | None:
    """The columns to copy from and to."""
    old = (row.start - 1) // width if request.column is None else request.column
    request.column = new = (row.start + len(row.tokens) - 1) // width
    if old < 0 or old == new:
        return None
    source, request.accepted = old + request.accepted - 1, 1
    return source, new


def move_after(row: Row, request: RequestState, width: int) -> tuple[int, int] | None:
    column, own_end = request.column or 0, row.start + len(row.tokens) - row.num_drafts
    edge = (own_end + request.accepted - 1) // width * width
    if edge < own_end:
        return None
    source, destination = column + edge - own_end, edge // width - 1
    if destination == column:
        request.accepted = 1
    return None if source == destination else (source, destination)


def of_row(
    row: Row, request: RequestState, table: Sequence[int], config: Config, layout: Any
) -> State:
    start, count, column = row.start, len(row.tokens), request.column or 0
    is_a_tail = start > 0 and count - row.num_drafts == 1
    decodes = start >= request.prefill_end or is_a_tail
    if config.draft_tokens and decodes and count <= config.draft_tokens + 1:
        read = block_at(table, column + request.accepted - 1)
        saved = [(start + 1 + index, column + index) for index in range(count)]
    else:
        read = block_at(table, column) if start else None
        saved = [(start + count, column), *_checkpoint(row, config, layout)]
    writes = [(length, block) for length, at in saved if (block := block_at(table, at))]
    return State(read=read, writes=writes)


def _checkpoint(row: Row, config: Config, layout: Any) -> list[tuple[int, int]]:
    """The length and column of a state from the middle of the row. vLLM's own function says."""
    if not (alignment := checkpoint_alignment(config)):
        return []
    checkpoint = import_module("vllm.model_executor.layers.mamba.checkpoint")
    [offset], [column] = checkpoint.compute_mamba_prefill_checkpoints(
        seq_lens=[row.start + len(row.tokens)],
        query_lens=[len(row.tokens)],
        hash_block_size=layout.hash_block_size,
        mamba_block_size=config.block_size,
        checkpoint_alignment=alignment,
        cache_hit_alignment_tokens=layout.cache_hit_alignment_tokens,
        num_hash_lookahead_tokens=max(cache.lookahead for cache in config.caches),
    )
    return [(row.start + offset, column)] if offset else []
