"""From logits to tokens, such that no request's draw depends on another's."""

import math
from collections.abc import Iterable
from hashlib import blake2b

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from stepcheck_kernels import sample
from stepcheck_kernels.arrays import send

KEY_BYTES = 8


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


def choose(logits: Tensor, sampling: Sampling, places: Iterable[tuple[str, int]]) -> Tensor:
    """One token per line of `logits`. `places` has the request id and position of each line.

    It takes the best score after adding Gumbel noise. Rounding errors vary with the batch, and they
    change that only at a near tie, where they would shift every threshold of a cumulative sum.
    """
    if sampling.temperature < torch.finfo(torch.float32).tiny:
        return sample(logits)
    digests = (
        blake2b(repr((sampling.seed, *place)).encode(), digest_size=KEY_BYTES).digest()
        for place in places
    )
    keys = np.frombuffer(bytearray().join(digests), np.int32).reshape(len(logits), -1)
    return sample(logits, send(keys, logits.device), sampling.temperature, sampling.top_p)


def penalize(logits: Tensor, contexts: Tensor, penalty: float) -> Tensor:
    """A copy in which each token of a line's context is less likely, however often it occurs."""
    penalized, tokens = logits.to(torch.float32, copy=True), contexts.long()
    seen = penalized.gather(1, tokens)
    return penalized.scatter_(1, tokens, torch.where(seen < 0, seen * penalty, seen / penalty))
