"""What a layer does between its matrix products, each in one launch and one pass over memory."""

import math

import triton
import triton.language as tl
from torch import Tensor

ACTIVATION_TILE = 1024
ELEMENTS_PER_WARP = 512
MOST_WARPS = 16

GELU_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))
GELU_CUBIC = tl.constexpr(0.044715)
"""The tanh form of GELU is `x * sigmoid(GELU_SLOPE * (x + GELU_CUBIC * x**3))`."""


def add_and_norm(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    epsilon: float,
    update_weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, size = hidden.shape
    padded_size = triton.next_power_of_2(size)
    total = hidden if update is None else hidden.new_empty(hidden.shape)
    normed = hidden.new_empty(hidden.shape)
    _add_and_norm[(tokens,)](
        total,
        normed,
        hidden,
        update,
        weight,
        update_weight,
        epsilon,
        SIZE=size,
        PADDED_SIZE=padded_size,
        num_warps=min(triton.cdiv(padded_size, ELEMENTS_PER_WARP), MOST_WARPS),
    )
    return total, normed


@triton.jit
def _add_and_norm(
    total: tl.tensor,
    normed: tl.tensor,
    hidden: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    update_weight: tl.tensor,
    epsilon: tl.tensor,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    """One program per token."""
    channel = tl.arange(0, PADDED_SIZE)
    inside = channel < SIZE
    offset = tl.program_id(0).to(tl.int64) * SIZE + channel
    values = tl.load(hidden + offset, inside, other=0.0)
    if update is not None:
        added = tl.load(update + offset, inside, other=0.0).to(tl.float32)
        if update_weight is not None:
            added = _norm(added, tl.load(update_weight + channel, inside, other=0.0), epsilon, SIZE)
        values = (values.to(tl.float32) + added).to(values.dtype)
        tl.store(total + offset, values, inside)
    weights = tl.load(weight + channel, inside, other=0.0)
    tl.store(normed + offset, _norm(values.to(tl.float32), weights, epsilon, SIZE), inside)


@triton.jit
def _norm(
    values: tl.tensor, weights: tl.tensor, epsilon: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon) * weights


def activate(gate_up: Tensor, activation: str) -> Tensor:
    tokens, size = len(gate_up), gate_up.shape[1] // 2
    product = gate_up.new_empty((tokens, size))
    _activate[tokens, triton.cdiv(size, ACTIVATION_TILE)](
        product, gate_up, GELU=activation == "gelu_tanh", SIZE=size, TILE=ACTIVATION_TILE
    )
    return product


@triton.jit
def _activate(
    product: tl.tensor,
    gate_up: tl.tensor,
    GELU: tl.constexpr,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = channel < SIZE
    gate_up += token * 2 * SIZE + channel
    gate = tl.load(gate_up, inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up + SIZE, inside, other=0.0).to(tl.float32)
    opening = (gate + gate * gate * gate * GELU_CUBIC) * GELU_SLOPE if GELU else gate
    tl.store(product + token * SIZE + channel, gate / (1 + tl.exp(-opening)) * up, inside)
