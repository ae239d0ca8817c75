"""What a layer does between its matrix products, in plain torch."""

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu


def add_and_norm(
    hidden: Tensor,
    update: Tensor | None,
    weight: Tensor,
    epsilon: float,
    update_weight: Tensor | None,
) -> tuple[Tensor, Tensor]:
    if update is not None:
        if update_weight is not None:
            update = norm(update, update_weight, epsilon).to(hidden.dtype)
        hidden = hidden + update
    return hidden, norm(hidden, weight, epsilon).to(hidden.dtype)


def norm(values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """The RMS norm over the last dimension, in the weight's type."""
    return torch.rms_norm(values.to(weight.dtype), weight.shape, weight, epsilon)


def activate(gate_up: Tensor, activation: str) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return (silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")).mul_(up)
