"""A batch's rows as arrays, checked: a bad index on CUDA ends the process without a word on why."""

from collections.abc import Sequence
from itertools import chain
from typing import Self

import numpy as np
from attrs import frozen

from stepcheck_kernels.arrays import spread
from stepcheck_reference.torch.board import Board
from stepcheck_spec.records import Row


@frozen(eq=False)
class Rows:
    records: Sequence[Row]
    starts: np.ndarray
    ends: np.ndarray
    drafts: np.ndarray
    """How many each row has."""
    tokens: np.ndarray
    """Of all rows, end to end. Each is in the vocabulary, or is a stand-in on the board."""
    owners: np.ndarray
    """The row of each token."""
    positions: np.ndarray

    @classmethod
    def read(cls, records: Sequence[Row], vocab_size: int, board: Board) -> Self:
        starts = np.array([row.start for row in records], np.int64)
        lengths = np.array([len(row.tokens) for row in records], np.int64)
        drafts = np.array([row.num_drafts for row in records], np.int64)
        for number in np.flatnonzero((starts < 0) | (drafts < 0) | (drafts >= lengths)).tolist():
            row = records[number]
            raise ValueError(
                f"the row of request {row.request_id!r} starts at {row.start}, "
                f"with {len(row.tokens)} tokens of which {row.num_drafts} are drafts"
            )

        owners, offsets = spread(lengths)
        given = np.array(list(chain.from_iterable([row.tokens for row in records])))
        known = (given >= 0) & (given < vocab_size)
        is_own = offsets < (lengths - drafts)[owners]
        stands_in = is_own & board.holds(given)
        for at in np.flatnonzero(is_own & ~known & ~stands_in):
            row = records[owners[at]]
            raise ValueError(
                f"request {row.request_id!r} has the token {row.tokens[offsets[at]]}, "
                f"but the model's vocabulary is 0 to {vocab_size - 1}"
            )
        # No sampled token equals an unknown draft, so what follows it is never used, and 0 will do.
        tokens = np.where(stands_in, board.shorten(given), given * known).astype(np.int32)
        return cls(
            records, starts, starts + lengths, drafts, tokens, owners, starts[owners] + offsets
        )

    def wanted(self) -> np.ndarray:
        """Which tokens need logits: each row's last own one, and its drafts."""
        return np.flatnonzero(self.positions >= (self.ends - self.drafts - 1)[self.owners])
