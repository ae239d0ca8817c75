"""Paged attention in plain torch: gather each row's context, and hand it to SDPA."""

import sys
from collections import defaultdict
from functools import lru_cache

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from stepcheck_kernels.ragged import RaggedBatch

LENGTH_CLASS = 64
"""Rows share an attention call if their contexts round to the same multiple of this."""
KINDS_OF_LAYER = 4
"""Window and full layers take turns, each kind with a batch of its own."""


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


@lru_cache(maxsize=KINDS_OF_LAYER)
def _cohorts(batch: RaggedBatch, dtype: torch.dtype) -> list[_Cohort]:
    """Cached, so that the first layer works out the addresses for all the others."""
    classes = defaultdict(list)
    lengths = zip(batch.query_starts.diff().tolist(), batch.context_lengths.tolist(), strict=True)
    for row, (query_length, context_length) in enumerate(lengths):
        if query_length and context_length:
            read = min(context_length, (batch.window or context_length) + query_length - 1)
            classes[query_length, read // LENGTH_CLASS].append(row)
    return [_cohort(batch, rows, length, dtype) for (length, _), rows in classes.items()]


def _cohort(batch: RaggedBatch, rows: list[int], query_length: int, dtype: torch.dtype) -> _Cohort:
    lengths = batch.context_lengths[rows, None]
    window = min(int(lengths.max()), batch.window or sys.maxsize)
    offsets = torch.arange(query_length, device=lengths.device)
    firsts = (lengths - query_length - window + 1).clamp_(min=0)
    positions = firsts + torch.arange(int((lengths - firsts).max()), device=lengths.device)
    # Padding repeats the row's last position. An unused slot may hold NaN, which no mask hides.
    read = positions.minimum(lengths - 1)
    blocks = batch.block_tables[batch.lines[rows, None], read // batch.block_size].long()
    ages = (lengths - query_length + offsets)[:, None, :, None] - positions[:, None, None]
    hidden = (ages < 0) | (ages >= window)
    return _Cohort(
        tokens=(batch.query_starts[rows, None] + offsets).flatten(),
        slots=(blocks * batch.block_size + read % batch.block_size).flatten(),
        mask=torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf),
    )
