"""The matrix products, which are nearly all of a step's time on a CPU."""

import torch
from torch import Tensor
from torch.nn.functional import linear

MIN_PACKED_SIZE = 1 << 16
"""For a smaller weight, oneDNN's overhead is more than it saves."""


class Linear:
    """A projection whose weight never changes.

    A BLAS product first rearranges the weight, which with few rows costs as much as the arithmetic.
    So on a CPU the weight is rearranged once, by the oneDNN operators that `torch.compile` uses.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        packs = (
            weight.is_cpu
            and weight.dtype == torch.float32
            and weight.numel() >= MIN_PACKED_SIZE
            and torch.backends.mkldnn.is_available()  # type: ignore[no-untyped-call]
        )
        self._weight = torch.ops.mkldnn._reorder_linear_weight(weight) if packs else weight
        self._bias = bias

    def __call__(self, inputs: Tensor) -> Tensor:
        if not self._weight.is_mkldnn:
            return linear(inputs, self._weight, self._bias)
        product = torch.ops.mkldnn._linear_pointwise.default
        outputs: Tensor = product(inputs, self._weight, self._bias, "none", [], "")
        return outputs
