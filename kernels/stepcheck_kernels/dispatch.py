"""The public operations. Each checks its arguments, then calls a Triton kernel or its twin.

None of them waits for a CUDA device, so all can be captured in a graph. For the same reason they
check shapes and types only: keeping slots and blocks inside the cache is the caller's job.
"""

from importlib import import_module
from types import ModuleType
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from stepcheck_kernels import twins
from stepcheck_kernels.ragged import RaggedBatch

Activation: TypeAlias = Literal["silu", "gelu_tanh"]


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


def rotate_and_write(
    key_cache: Tensor,
    value_cache: Tensor,
    projected: Tensor,
    rotation: Tensor,
    slots: Tensor,
    norms: Tensor | None = None,
    epsilon: float = 0.0,
) -> Tensor:
    """Apply RoPE to queries and keys, store keys and values as `write_kv` does, return queries.

    `projected` is `[tokens, heads + 2 * kv_heads, head_size]`: queries, keys, then values.
    `rotation` is `[tokens, 2, head_size / 2]`: cosines and sines, by which channel `i` turns with
    channel `i + head_size / 2`. `norms`, `[2, head_size]`, are the weights of an RMS norm that each
    query and each key goes through first.
    """
    _check_caches(key_cache, value_cache, projected)
    _, kv_heads, head_size = key_cache.shape
    tokens, all_heads, _ = projected.shape
    if all_heads <= 2 * kv_heads or head_size % 2:
        raise ValueError(f"heads of {projected.shape} do not fit a cache of {key_cache.shape}")
    _check_packed("projected", projected, len(slots), all_heads, head_size)
    _check_packed("rotation", rotation, tokens, 2, head_size // 2)
    _check_packed("norms", norms, 2, head_size)
    arguments = key_cache, value_cache, projected, rotation, slots, norms, epsilon
    queries: Tensor = _launch("rotate_and_write", *arguments)
    return queries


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
    """Causal attention of `queries`, `[tokens, heads, head_size]`, over each row's window.

    The batch's own keys and values must be in the cache already. The result is contiguous, has the
    shape of `queries`, and is zero in padding rows. `scale` defaults to `head_size ** -0.5`.
    """
    _check_caches(key_cache, value_cache, queries)
    _, heads, head_size = queries.shape
    if heads % key_cache.shape[1] or head_size != key_cache.shape[2]:
        raise ValueError(f"queries of {queries.shape} do not fit a cache of {key_cache.shape}")
    scale = head_size**-0.5 if scale is None else scale
    if not scale > 0:
        raise ValueError(f"the scale must be above 0, not {scale}")
    output: Tensor = _launch("paged_attention", queries, key_cache, value_cache, batch, scale)
    return output


def add_and_norm(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    epsilon: float,
    update_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`hidden + update`, each `[tokens, size]`, and the RMS norm of that sum.

    With `update_weight`, the update goes through a norm of its own first. Weights are at least
    fp32, and the results have the type of `hidden`.
    """
    tokens, size = hidden.shape
    _check_packed("hidden", hidden, tokens, size)
    _check_packed("update", update, tokens, size)
    _check_packed("weight", weight, size)
    _check_packed("update_weight", update_weight, size)
    total, normed = _launch("add_and_norm", hidden, update, weight, epsilon, update_weight)
    return total, normed


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """The activation of the first half of `[tokens, 2 * size]`, times the second half."""
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f"the activation must be silu or gelu_tanh, not {activation!r}")
    _check_packed("gate_up", gate_up, len(gate_up), gate_up.shape[1] // 2 * 2)
    product: Tensor = _launch("activate", gate_up, activation)
    return product


def sample(
    logits: Tensor, keys: Tensor | None = None, temperature: float = 1.0, top_p: float = 1.0
) -> Tensor:
    """An int32 token for each line of `logits`, or -1 if the line's best is NaN or infinite.

    Without `keys` it is the likeliest token. With them, `[lines, 2]` int32, it is a draw that the
    line's key fixes, among the fewest likeliest tokens that make up `top_p`.
    """
    lines, vocab_size = logits.shape
    _check_packed("logits", logits, lines, vocab_size)
    _check_packed("keys", keys, lines, 2)
    if not (temperature >= torch.finfo(torch.float32).tiny and 0 < top_p <= 1):
        raise ValueError(f"cannot draw at a temperature of {temperature} and top_p of {top_p}")
    tokens: Tensor = _launch("sample", logits, keys, float(temperature), float(top_p))
    return tokens


def _check_packed(name: str, tensor: Tensor | None, *shape: int) -> None:
    if tensor is not None and not (tensor.shape == shape and tensor.is_contiguous()):
        raise ValueError(f"{name} must be contiguous, and have the shape {shape}")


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
