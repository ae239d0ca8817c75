"""Filling the cache, in plain torch."""

import torch
from torch import Tensor

from stepcheck_kernels.twins.layer import norm


def write_kv(
    key_cache: Tensor, value_cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    real = slots >= 0
    if not real.all():
        keys, values, slots = keys[real], values[real], slots[real]
    slots = slots.long()
    key_cache.index_copy_(0, slots, keys)
    value_cache.index_copy_(0, slots, values)


def rotate_and_write(
    key_cache: Tensor,
    value_cache: Tensor,
    projected: Tensor,
    rotation: Tensor,
    slots: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> Tensor:
    kv_heads = key_cache.shape[1]
    heads = projected.shape[1] - 2 * kv_heads
    turning, values = projected[:, :-kv_heads], projected[:, -kv_heads:]
    if norms is not None:
        parts = (
            norm(turning[:, :heads], norms[0], epsilon),
            norm(turning[:, heads:], norms[1], epsilon),
        )
        turning = torch.cat(parts, dim=1)
    halves = torch.unflatten(turning, 2, (2, -1))
    cos, sin = rotation[:, None, :1], rotation[:, None, 1]
    turned = halves * cos
    turned[:, :, 0].addcmul_(halves[:, :, 1], sin, value=-1)
    turned[:, :, 1].addcmul_(halves[:, :, 0], sin)
    turned = turned.flatten(2).to(projected.dtype)
    write_kv(key_cache, value_cache, turned[:, heads:], values, slots)
    return turned[:, :heads]


def copy_blocks(cache: Tensor, copies: Tensor, block_size: int) -> None:
    def block(index: int) -> Tensor:
        return cache.narrow(-3, index * block_size, block_size)

    for source, destination in copies.tolist():
        block(destination).copy_(block(source))
