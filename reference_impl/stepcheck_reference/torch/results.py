"""Sampled tokens that the host has not seen yet."""

from collections.abc import Sequence
from functools import cached_property
from typing import overload

from torch import Tensor

from stepcheck_kernels.noise import NO_TOKEN
from stepcheck_reference.torch.device import Download
from stepcheck_reference.torch.drafts import Propose, verify
from stepcheck_reference.torch.errors import ModelError
from stepcheck_spec.records import Row, Sampled


class Results(Sequence[Sampled]):
    """The answers to a batch. The first read waits for the device."""

    def __init__(
        self, rows: Sequence[Row], tokens: Tensor, first: int, propose: Propose | None
    ) -> None:
        self.first = first
        """The number of the first token on the board."""
        self._rows, self._propose = rows, propose
        self._download = Download(tokens)

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Sampled: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Sampled]: ...
    def __getitem__(self, index: int | slice) -> Sampled | Sequence[Sampled]:
        if isinstance(index, slice):
            return [self[number] for number in range(len(self))[index]]
        answer = self._answers[index]
        if NO_TOKEN in answer.tokens:
            row = self._rows[index]
            position = row.start + len(row.tokens) - row.num_drafts + answer.tokens.index(NO_TOKEN)
            raise ModelError(
                f"the model gave NaN or infinite logits for the token at position {position}; "
                "in float16 that is most often an overflow, so try bfloat16 or float32"
            )
        return answer

    @cached_property
    def _answers(self) -> list[Sampled]:
        tokens, kept, end = tuple(self._download.wait().tolist()), [], 0
        for row in self._rows:
            start, end = end, end + 1 + row.num_drafts
            sampled = tokens[start:end]
            kept.append(
                verify(row.tokens[-row.num_drafts :], sampled) if row.num_drafts else sampled
            )
        if self._propose:
            return list(map(Sampled, kept, map(tuple, self._propose(kept))))
        return list(map(Sampled, kept))
