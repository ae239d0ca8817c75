"""The matrix products, which are nearly all of a step's time on a CPU.

A BLAS product first rearranges the weight, which with few rows costs as much as the arithmetic. So
in fp32 on a CPU, a weight is rearranged once, at loading. A decode then spends its time on reading
the weight. But most checkpoints hold only 16 bits of each number, and FBGEMM can keep those as they
are, and widen them in registers: the same fp32 arithmetic, for half the reading.
"""

import math
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import linear

Linear: TypeAlias = Callable[[Tensor], Tensor]

MIN_PACKED_SIZE = 1 << 16
"""For a smaller weight, the libraries' overhead is more than they save."""
HALF_TOP_EXPONENT = 15
HALF_RESOLUTION = 2.0**-25
"""What fp16 loses of a number near zero: under 2**-39 of the largest weight, once scaled."""


def prepare_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """A projection whose weight never changes."""
    if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= MIN_PACKED_SIZE:
        if "fbgemm" in torch.backends.quantized.supported_engines and (
            scale := _half_scale(weight)
        ):
            halves = torch.ops.quantized.linear_prepack_fp16(weight * scale, bias)
            return lambda inputs: torch.ops.quantized.linear_dynamic_fp16(inputs / scale, halves)
        if torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call]
            packed = torch.ops.mkldnn._reorder_linear_weight(weight)
            product = torch.ops.mkldnn._linear_pointwise.default
            return lambda inputs: product(inputs, packed, bias, "none", [], "")
    return lambda inputs: linear(inputs, weight, bias)


def _half_scale(weight: Tensor) -> float | None:
    """A power of two that moves a weight to the top of fp16's range, if fp16 then holds it."""
    _, exponent = math.frexp(weight.abs().max())
    scale = 2.0 ** (HALF_TOP_EXPONENT - exponent)
    scaled = weight * scale
    return scale if scaled.sub_(scaled.half()).abs_().max() <= HALF_RESOLUTION else None
