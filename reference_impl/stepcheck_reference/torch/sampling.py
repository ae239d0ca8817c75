"""From logits to tokens, such that no request's draw depends on another's."""

import math
from collections.abc import Iterable
from hashlib import blake2b

import torch
from attrs import frozen
from torch import Tensor


@frozen
class Sampling:
    """Greedy at temperature 0. Otherwise the seed, a request's id and a position fix each draw."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0

    def __attrs_post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ValueError(f"the temperature must be 0 or more, not {self.temperature}")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {self.top_p}")


def sample(logits: Tensor, sampling: Sampling, places: Iterable[tuple[str, int]]) -> Tensor:
    """One token per line of `logits`. `places` has the request id and position of each line.

    It takes the best score after adding Gumbel noise. Rounding errors vary with the batch, and they
    change that only at a near tie, where they would shift every threshold of a cumulative sum.
    """
    if sampling.temperature < torch.finfo(torch.float32).tiny:
        return logits.argmax(1)
    scores = (logits.float() - logits.amax(1, keepdim=True)) / sampling.temperature
    if sampling.top_p < 1:
        scores.masked_fill_(_outside_nucleus(scores, sampling.top_p), -math.inf)
    uniform, generator = torch.empty_like(scores), torch.Generator(scores.device)
    for line, place in zip(uniform, places, strict=True):
        digest = blake2b(repr((sampling.seed, *place)).encode(), digest_size=7).digest()
        line.uniform_(generator=generator.manual_seed(int.from_bytes(digest)))
    noise = -uniform.clamp_(min=1e-20).log_().neg_().log_()
    return (scores + noise).argmax(1)


def _outside_nucleus(scores: Tensor, top_p: float) -> Tensor:
    """The tokens beyond the fewest likeliest ones that make up `top_p`."""
    probabilities, tokens = scores.softmax(1).sort(dim=1, descending=True, stable=True)
    outside = probabilities.cumsum(1) - probabilities > top_p
    return torch.empty_like(outside).scatter_(1, tokens, outside)
