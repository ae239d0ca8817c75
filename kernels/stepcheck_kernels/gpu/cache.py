"""Kernels that fill the cache. Offsets are int64, since a cache can pass 2**31 elements."""

import triton
import triton.language as tl
from torch import Tensor

COPY_TILE = 1024
HEADS_PER_PROGRAM = 8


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


def rotate_and_write(
    key_cache: Tensor,
    value_cache: Tensor,
    projected: Tensor,
    rotation: Tensor,
    slots: Tensor,
    norms: Tensor | None,
    epsilon: float,
) -> Tensor:
    tokens, all_heads, head_size = projected.shape
    kv_heads = key_cache.shape[1]
    queries = projected.new_empty((tokens, all_heads - 2 * kv_heads, head_size))
    _rotate_and_write[tokens, triton.cdiv(all_heads, HEADS_PER_PROGRAM)](
        queries,
        key_cache,
        value_cache,
        projected,
        rotation,
        slots.contiguous(),
        norms,
        epsilon,
        HEADS=queries.shape[1],
        KV_HEADS=kv_heads,
        HALF=head_size // 2,
        PADDED_HALF=triton.next_power_of_2(head_size // 2),
        TILE=HEADS_PER_PROGRAM,
    )
    return queries


@triton.jit
def _rotate_and_write(
    queries: tl.tensor,
    key_cache: tl.tensor,
    value_cache: tl.tensor,
    projected: tl.tensor,
    rotation: tl.tensor,
    slots: tl.tensor,
    norms: tl.tensor,
    epsilon: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program per token and tile of heads, be they queries, keys or values."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    channel = tl.arange(0, PADDED_HALF)[None, :]
    inside = channel < HALF
    real = (head < HEADS + 2 * KV_HEADS) & inside
    projected += (token * (HEADS + 2 * KV_HEADS) + head) * 2 * HALF + channel
    low, high = tl.load(projected, real, other=0.0), tl.load(projected + HALF, real, other=0.0)

    first, second = low.to(tl.float32), high.to(tl.float32)
    if norms is not None:
        squares = tl.sum(first * first + second * second, 1)[:, None]
        scale = tl.rsqrt(squares / (2 * HALF) + epsilon)
        norms += tl.where(head < HEADS, 0, 2 * HALF) + channel
        first *= scale * tl.load(norms, real, other=0.0)
        second *= scale * tl.load(norms + HALF, real, other=0.0)
    rotation += token * 2 * HALF + channel
    cos, sin = tl.load(rotation, inside, other=0.0), tl.load(rotation + HALF, inside, other=0.0)
    first, second = first * cos - second * sin, second * cos + first * sin

    queries += (token * HEADS + head) * 2 * HALF + channel
    _store_halves(queries, first, second, real & (head < HEADS), HALF)
    slot = tl.load(slots + token).to(tl.int64)
    stored = real & (slot + tl.zeros_like(head) >= 0) & (head >= HEADS)
    offset = (slot * KV_HEADS + head - HEADS) * 2 * HALF + channel
    _store_halves(key_cache + offset, first, second, stored & (head < HEADS + KV_HEADS), HALF)
    offset -= KV_HEADS * 2 * HALF
    _store_halves(value_cache + offset, low, high, stored & (head >= HEADS + KV_HEADS), HALF)


@triton.jit
def _store_halves(
    place: tl.tensor, first: tl.tensor, second: tl.tensor, mask: tl.tensor, HALF: tl.constexpr
) -> None:
    tl.store(place, first, mask)
    tl.store(place + HALF, second, mask)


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
