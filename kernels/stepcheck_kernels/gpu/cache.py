"""Kernels that fill the cache. Offsets are int64, since a cache can pass 2**31 elements."""

import triton
import triton.language as tl
from torch import Tensor

COPY_TILE = 1024


def write_kv(
    key_cache: Tensor, value_cache: Tensor, keys: Tensor, values: Tensor, slots: Tensor
) -> None:
    tokens, kv_heads, head_size = keys.shape
    _write_kv[(tokens,)](
        key_cache,
        value_cache,
        keys,
        values,
        slots.contiguous(),
        keys.stride(),
        values.stride(),
        HEAD_SIZE=head_size,
        SLOT_SIZE=kv_heads * head_size,
        PADDED_SLOT_SIZE=triton.next_power_of_2(kv_heads * head_size),
    )


@triton.jit
def _write_kv(
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    HEAD_SIZE: tl.constexpr,
    SLOT_SIZE: tl.constexpr,
    PADDED_SLOT_SIZE: tl.constexpr,
) -> None:
    """One program per token."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    element = tl.arange(0, PADDED_SLOT_SIZE)
    inside = element < SLOT_SIZE
    head, channel = element // HEAD_SIZE, element % HEAD_SIZE
    keys += token * key_strides[0] + head * key_strides[1] + channel * key_strides[2]
    values += token * value_strides[0] + head * value_strides[1] + channel * value_strides[2]
    tl.store(key_cache + slot * SLOT_SIZE + element, tl.load(keys, inside), inside)
    tl.store(value_cache + slot * SLOT_SIZE + element, tl.load(values, inside), inside)


def copy_blocks(cache: Tensor, copies: Tensor, block_size: int) -> None:
    slots, kv_heads, head_size = cache.shape[-3:]
    plane_size = slots * kv_heads * head_size
    block_elements = block_size * kv_heads * head_size
    _copy_blocks[triton.cdiv(block_elements, COPY_TILE), cache.numel() // plane_size](
        cache,
        copies.contiguous(),
        len(copies),
        plane_size,
        BLOCK_ELEMENTS=block_elements,
        TILE=COPY_TILE,
    )


@triton.jit(do_not_specialize=["count"])
def _copy_blocks(
    cache: tl.tensor,
    copies: tl.tensor,
    count: tl.tensor,
    plane_size: tl.tensor,
    BLOCK_ELEMENTS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes one stretch of a block through every copy, so chains cannot race."""
    element = tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = element < BLOCK_ELEMENTS
    cache += tl.program_id(1).to(tl.int64) * plane_size + element
    for index in range(count):
        source = tl.load(copies + 2 * index).to(tl.int64)
        destination = tl.load(copies + 2 * index + 1).to(tl.int64)
        data = tl.load(cache + source * BLOCK_ELEMENTS, inside)
        tl.store(cache + destination * BLOCK_ELEMENTS, data, inside)
        tl.debug_barrier()
