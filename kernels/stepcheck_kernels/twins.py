"""The kernels in plain torch: their specification, and what runs where there is no CUDA."""

from collections import defaultdict
from functools import lru_cache

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stepcheck_kernels.ragged import RaggedBatch

LENGTH_CLASS = 64
"""Rows share an attention call if their contexts round to the same multiple of this."""


def write_kv(
    key_cache: Tensor, value_cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    real = slots >= 0
    if not real.all():
        keys, values, slots = keys[real], values[real], slots[real]
    slots = slots.long()
    key_cache.index_copy_(0, slots, keys)
    value_cache.index_copy_(0, slots, values)


def copy_blocks(cache: Tensor, copies: Tensor, block_size: int) -> None:
    def block(index: int) -> Tensor:
        return cache.narrow(-3, index * block_size, block_size)

    for source, destination in copies.tolist():
        block(destination).copy_(block(source))


def paged_attention(
    queries: Tensor, key_cache: Tensor, value_cache: Tensor, batch: RaggedBatch, scale: float
) -> Tensor:
    _, heads, head_size = queries.shape
    kv_heads = key_cache.shape[1]
    output = queries.new_zeros(queries.shape)
    for cohort in _cohorts(batch, queries.dtype):
        rows, _, query_length, context_length = cohort.mask.shape
        keys, values = (
            cache.index_select(0, cohort.slots)
            .view(rows, context_length, kv_heads, head_size)
            .transpose(1, 2)
            for cache in (key_cache, value_cache)
        )
        own = queries.index_select(0, cohort.tokens)
        if query_length == 1:
            # The heads of a group pose as the queries of one head, which reads each key once.
            own = own.view(rows, kv_heads, -1, head_size)
            attended = scaled_dot_product_attention(own, keys, values, cohort.mask, scale=scale)
        else:
            own = own.view(rows, query_length, heads, head_size).transpose(1, 2)
            attended = scaled_dot_product_attention(
                own, keys, values, cohort.mask, scale=scale, enable_gqa=True
            ).transpose(1, 2)
        output.index_copy_(0, cohort.tokens, attended.reshape(-1, heads, head_size))
    return output


@frozen
class _Cohort:
    """Rows with the same query count and similar contexts, padded to the longest of them."""

    tokens: Tensor
    """`[rows * query_length]`"""
    slots: Tensor
    """`[rows * context_length]`"""
    mask: Tensor
    """`[rows, 1, query_length, context_length]`, to add to the scores."""


@lru_cache(maxsize=1)
def _cohorts(batch: RaggedBatch, dtype: torch.dtype) -> list[_Cohort]:
    """Cached, so that the first layer works out the addresses for all the others."""
    classes = defaultdict(list)
    lengths = zip(batch.query_starts.diff().tolist(), batch.context_lengths.tolist(), strict=True)
    for row, (query_length, context_length) in enumerate(lengths):
        if query_length and context_length:
            classes[query_length, context_length // LENGTH_CLASS].append(row)
    return [_cohort(batch, rows, length, dtype) for (length, _), rows in classes.items()]


def _cohort(batch: RaggedBatch, rows: list[int], query_length: int, dtype: torch.dtype) -> _Cohort:
    lengths = batch.context_lengths[rows, None]
    positions = torch.arange(int(lengths.max()), device=lengths.device)
    offsets = torch.arange(query_length, device=lengths.device)
    # Padding repeats the row's last position. An unused slot may hold NaN, which no mask hides.
    read = positions.minimum(lengths - 1)
    blocks = batch.block_tables[rows].gather(1, read // batch.block_size).long()
    future = positions > (lengths - query_length + offsets)[:, None, :, None]
    return _Cohort(
        tokens=(batch.query_starts[rows, None] + offsets).flatten(),
        slots=(blocks * batch.block_size + read % batch.block_size).flatten(),
        mask=torch.zeros_like(future, dtype=dtype).masked_fill_(future, -torch.inf),
    )
