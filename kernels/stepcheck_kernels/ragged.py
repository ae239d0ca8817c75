"""Which query tokens belong to which row, and where each row's context lives."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from stepcheck_kernels.arrays import send
from stepcheck_kernels.tiling import Card, Heads, choose_tiling
from stepcheck_kernels.work import WorkList, list_work


@frozen(eq=False)
class RaggedBatch:
    """The layout of one batch. Build it once, and give it to every layer, on one stream.

    A row's queries are the last positions of its context, so a prefill chunk, a decode and a
    decode with drafts differ only in their lengths. A row with a context of 0 is padding.

    The tensors are contiguous int32, on the cache's device. The Triton kernel reads the tables and
    the work list at every launch, so a CUDA graph may be replayed after refilling them. The torch
    twin reads the other tensors in place of the list, and once per record.
    """

    query_starts: Tensor
    """`[rows + 1]`: row `r` owns the tokens from `query_starts[r]` up to `query_starts[r + 1]`.
    Every token, padding too, must have a row."""
    context_lengths: Tensor
    """`[rows]`: each row's positions, its own queries included."""
    lines: Tensor
    """`[rows]`: each row's line of the tables, which can thus stay in place from step to step."""
    block_tables: Tensor
    """`[lines, width]`. Entries past a row's context, or before its window, are never read."""
    block_size: int
    window: int | None
    """How many positions a query sees, its own included. None means all up to its own."""
    work: Callable[[Heads], WorkList]
    """The same rows, cut into programs for these heads."""

    @classmethod
    def build(
        cls,
        query_lengths: Sequence[int],
        context_lengths: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        block_size: int,
        device: torch.device | str = "cpu",
        *,
        window: int | None = None,
    ) -> Self:
        """Pack one entry per row into tensors, without waiting for the device."""
        if window is not None and window < 1:
            raise ValueError(f"a window must have 1 position or more, not {window}")
        width = max(1, -(-max(context_lengths, default=0) // block_size))
        tables = np.zeros((len(block_tables), width), np.int32)
        rows = zip(query_lengths, context_lengths, block_tables, strict=True)
        for row, (queries, context, table) in enumerate(rows):
            used = -(-context // block_size)
            if 0 < context < queries:
                raise ValueError(f"row {row} has {queries} queries in a context of {context}")
            if len(table) < used:
                raise ValueError(f"row {row} needs {used} blocks, but its table has {len(table)}")
            tables[row, :used] = table[:used]

        target = torch.device(device)
        starts = np.array([0, *accumulate(query_lengths)], np.int32)
        contexts = np.array(context_lengths, np.int32)
        lines = np.arange(len(tables), dtype=np.int32)

        @cache
        def work(heads: Heads) -> WorkList:
            lengths = np.diff(starts)
            tiling = choose_tiling(heads, int(lengths.max()), Card.of(target))
            return WorkList.send(
                tiling, list_work(tiling, lengths, contexts, lines, window), target
            )

        return cls(
            query_starts=send(starts, target),
            context_lengths=send(contexts, target),
            lines=send(lines, target),
            block_tables=send(tables, target),
            block_size=block_size,
            window=window,
            work=work,
        )
