"""The matrix products, which are nearly all of a step's time on a CPU."""

from torch import Tensor
from torch.nn.functional import linear


class Linear:
    """A projection whose weight never changes."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self._weight, self._bias = weight, bias

    def __call__(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self._weight, self._bias)
