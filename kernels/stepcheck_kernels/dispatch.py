"""The public operations. Each checks its arguments, then calls a Triton kernel or its twin.

None of them waits for a CUDA device, so all can be captured in a graph. For the same reason they
check shapes and types only: keeping slots and blocks inside the cache is the caller's job.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from stepcheck_kernels import twins
from stepcheck_kernels.ragged import RaggedBatch


def write_kv(
    key_cache: Tensor, value_cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    """Store `keys[i]` and `values[i]`, each `[kv_heads, head_size]`, in slot `slots[i]`.

    A slot of -1 marks padding, which is dropped. Tokens that share a slot race for it.
    """
    _check_caches(key_cache, value_cache, keys, values)
    expected = (len(slots), *key_cache.shape[1:])
    if not keys.shape == values.shape == expected:
        raise ValueError(f"keys are {keys.shape} and values {values.shape}; expected {expected}")
    _launch("write_kv", key_cache, value_cache, keys, values, slots)


def copy_blocks(cache: Tensor, copies: Tensor, block_size: int) -> None:
    """Apply `copies`, `[count, 2]` pairs of source and destination block, in order.

    A copy sees the ones before it. The cache may have leading dimensions, as in
    `[layers, 2, slots, kv_heads, head_size]`, so that one call serves a whole model.
    """
    if not cache.is_contiguous():
        raise ValueError("the cache must be contiguous")
    if len(copies):
        _launch("copy_blocks", cache, copies, block_size)


def paged_attention(
    queries: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    batch: RaggedBatch,
    scale: float | None = None,
) -> Tensor:
    """Causal attention of `queries`, `[tokens, heads, head_size]`, over each row's context.

    The batch's own keys and values must be in the cache already. The result is contiguous, has the
    shape of `queries`, and is zero in padding rows. `scale` defaults to `head_size ** -0.5`.
    """
    _check_caches(key_cache, value_cache, queries)
    _, heads, head_size = queries.shape
    if heads % key_cache.shape[1] or head_size != key_cache.shape[2]:
        raise ValueError(f"queries of {queries.shape} do not fit a cache of {key_cache.shape}")
    scale = head_size**-0.5 if scale is None else scale
    output: Tensor = _launch("paged_attention", queries, key_cache, value_cache, batch, scale)
    return output


def _check_caches(key_cache: Tensor, value_cache: Tensor, *operands: Tensor) -> None:
    if key_cache.ndim != 3 or key_cache.shape != value_cache.shape:
        raise ValueError("both caches must have one shape, [slots, kv_heads, head_size]")
    if not (key_cache.is_contiguous() and value_cache.is_contiguous()):
        raise ValueError("the caches must be contiguous")
    for tensor in (value_cache, *operands):
        if tensor.dtype != key_cache.dtype:
            raise ValueError(f"got {tensor.dtype} beside a key cache of {key_cache.dtype}")


def _launch(name: str, first: Tensor, *rest: object) -> Any:
    """Triton launches on the current device, which need not be the one that holds the tensors."""
    with torch.cuda.device(first.get_device()):  # -1 for a CPU tensor, which changes nothing.
        return getattr(_backend(first), name)(first, *rest)


def _backend(tensor: Tensor) -> ModuleType:
    """Triton is imported on first use, since the CPU path must work without it."""
    return import_module("stepcheck_kernels.gpu") if tensor.is_cuda else twins
