"""Sampled tokens that the host has not seen yet."""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from typing import overload

import numpy as np
import torch
from torch import Tensor

from stepcheck_reference.torch.device import Download
from stepcheck_reference.torch.drafts import propose, verify
from stepcheck_spec.records import Config, Row, Sampled

FIRST_NUMBER = 1 << 20
"""So that a placeholder which an engine forgot to fill in, such as -1, is no stand-in."""


class Board:
    """The newest sampled tokens, kept on the device for the rows that continue from them.

    Tokens are numbered as they are sampled. Number `n` has the stand-in `~n`, which is negative.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self._size = (config.overlap + 2) * config.ranks * config.max_batch_requests
        self._tokens = torch.zeros(self._size, dtype=torch.int32, device=device)
        self._count = FIRST_NUMBER

    def post(self, tokens: Tensor) -> int:
        """Put tokens in place of the oldest, and return the number of the first."""
        first, self._count = self._count, self._count + len(tokens)
        kept = tokens[-self._size :]
        start = (self._count - len(kept)) % self._size
        fitting = min(len(kept), self._size - start)
        self._tokens[start : start + fitting] = kept[:fitting]
        self._tokens[: len(kept) - fitting] = kept[fitting:]
        return first

    def holds(self, stand_in: int) -> bool:
        return max(FIRST_NUMBER, self._count - self._size) <= ~stand_in < self._count

    def shorten(self, stand_in: int) -> int:
        """An equivalent stand-in that fits 32 bits, however long the engine has run."""
        return ~(~stand_in % self._size)

    def resolve(self, tokens: Tensor) -> Tensor:
        """Replace shortened stand-ins, on the device."""
        posted = self._tokens.index_select(0, (~tokens).clamp_(min=0))
        return torch.where(tokens < 0, posted, tokens)


class Results(Sequence[Sampled]):
    """The answers to a batch. The first read waits for the device."""

    def __init__(
        self,
        rows: Sequence[Row],
        tokens: Tensor,
        first: int,
        contexts: Sequence[np.ndarray],
        draft_tokens: int,
    ) -> None:
        self.first = first
        """The number of the first token on the board."""
        self._rows, self._contexts, self._draft_tokens = rows, contexts, draft_tokens
        self._download = Download(tokens)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Sampled: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sampled]: ...
    def __getitem__(self, index: int | slice) -> Sampled | Sequence[Sampled]:
        return self._answers[index]

    @cached_property
    def _answers(self) -> list[Sampled]:
        tokens, answers = self._download.wait(), []
        ends = accumulate(1 + row.num_drafts for row in self._rows)
        for number, (row, end) in enumerate(zip(self._rows, ends, strict=True)):
            drafts = row.tokens[len(row.tokens) - row.num_drafts :]
            kept = verify(drafts, tokens[end - 1 - row.num_drafts : end])
            answers.append(Sampled(tuple(kept), self._propose(number, kept)))
        return answers

    def _propose(self, row: int, kept: Sequence[int]) -> tuple[int, ...]:
        if not self._draft_tokens:
            return ()
        return tuple(propose(np.append(self._contexts[row], kept), self._draft_tokens))
