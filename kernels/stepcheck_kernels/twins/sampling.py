"""Sampling in plain torch: the best score after Gumbel noise, among the tokens of the nucleus.

The nucleus is found without a sort. If the tokens that rank ahead of the winner already make up
`top_p`, the winner is outside it, and the same noise picks again among those tokens alone.
"""

import torch
from torch import Tensor

from stepcheck_kernels import noise

SLICE_LOGITS = 1 << 18
"""Lines are drawn in slices of about this size, whose temporaries stay in a CPU's cache."""


def sample(logits: Tensor, keys: Tensor | None, temperature: float, top_p: float) -> Tensor:
    peaks, tokens = logits.max(1)
    if keys is not None:
        lines = max(1, SLICE_LOGITS // logits.shape[1])
        for first in range(0, len(logits), lines):
            own = slice(first, first + lines)
            tokens[own] = _draw(logits[own].float(), peaks[own], keys[own], temperature, top_p)
    return tokens.int().masked_fill_(~peaks.isfinite(), noise.NO_TOKEN)


def _draw(logits: Tensor, peaks: Tensor, keys: Tensor, temperature: float, top_p: float) -> Tensor:
    vocabulary = torch.arange(logits.shape[1], dtype=torch.int32, device=logits.device)
    scores = (logits - peaks[:, None].float()).mul_(1 / temperature)
    scores.masked_fill_(logits == -torch.inf, -torch.inf)  # Even if the factor rounds to 0.
    noisy = _gumbel(vocabulary, keys).add_(scores)
    winners = noisy.argmax(1, keepdim=True)
    if top_p < 1:
        probabilities = scores.softmax(1)
        while True:
            drawn = logits.gather(1, winners)
            ahead = (logits > drawn) | ((logits == drawn) & (vocabulary < winners))
            outside = (probabilities * ahead).sum(1, keepdim=True) > top_p
            if not outside.any():
                break
            winners = noisy.masked_fill_(outside & ~ahead, -torch.inf).argmax(1, keepdim=True)
    return winners[:, 0]


def _gumbel(tokens: Tensor, keys: Tensor) -> Tensor:
    bits = (tokens ^ keys[:, :1]).mul_(noise.FIRST)
    bits.bitwise_xor_(_shift_right(bits, 16)).add_(keys[:, 1:]).mul_(noise.SECOND)
    bits.bitwise_xor_(_shift_right(bits, 15)).mul_(noise.THIRD)
    uniform = _shift_right(bits, 1).float().add_(0.5).mul_(noise.STEP).clamp_(max=noise.BELOW_ONE)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shift_right(bits: Tensor, count: int) -> Tensor:
    """As if the int32 were unsigned."""
    return (bits >> count).bitwise_and_((1 << 32 - count) - 1)
