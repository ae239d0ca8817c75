"""The newest sampled tokens, kept on the device for the rows that continue from them.

Tokens are numbered as they are sampled. Number `n` has the stand-in `-1 - n`, which a scheduler can
put in a row before the host has seen the token.
"""

import numpy as np
import torch
from torch import Tensor

from stepcheck_spec.records import Config

FIRST_NUMBER = 1 << 20
"""So that a placeholder which an engine forgot to fill in, such as -1, is no stand-in."""


class Board:
    def __init__(self, config: Config, device: torch.device) -> None:
        self._size = (config.overlap + 2) * config.ranks * config.max_batch_requests
        self._tokens = torch.zeros(self._size, dtype=torch.int32, device=device)
        self._oldest = self._count = FIRST_NUMBER

    def post(self, tokens: Tensor) -> int:
        """Put tokens in place of the oldest, and return the number of the first."""
        first, self._count = self._count, self._count + len(tokens)
        self._oldest = max(FIRST_NUMBER, self._count - self._size)
        kept = tokens[-self._size :]
        start = (self._count - len(kept)) % self._size
        fitting = min(len(kept), self._size - start)
        self._tokens[start : start + fitting] = kept[:fitting]
        self._tokens[: len(kept) - fitting] = kept[fitting:]
        return first

    def stand_in(self, number: int) -> int | None:
        """None if that token has left the board."""
        return -1 - number if number >= self._oldest else None

    def holds(self, stand_ins: np.ndarray) -> np.ndarray:
        numbers = -1 - stand_ins
        held: np.ndarray = (self._oldest <= numbers) & (numbers < self._count)
        return held

    def shorten(self, stand_ins: np.ndarray) -> np.ndarray:
        """Equivalent stand-ins that fit 32 bits, however long the engine has run."""
        short: np.ndarray = -1 - (-1 - stand_ins) % self._size
        return short

    def resolve(self, tokens: Tensor) -> Tensor:
        """Replace shortened stand-ins, on the device. A failed sample is reported when read."""
        posted = self._tokens.index_select(0, (~tokens).clamp_(min=0))
        return torch.where(tokens < 0, posted, tokens).clamp_(min=0)
