"""Which query tokens belong to which row, and where each row's context lives."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Self

import numpy as np
import torch
from attrs import frozen
from torch import Tensor


@frozen(eq=False)
class RaggedBatch:
    """The layout of one batch. Build it once and give it to every layer.

    A row's queries are the last positions of its context, so a prefill chunk, a decode and a
    decode with drafts differ only in their lengths. A row with a context of 0 is padding.

    The tensors are contiguous int32, on the cache's device. The Triton kernels read them at every
    launch, so a CUDA graph may be replayed after refilling them. The torch twin reads them once
    per record: after refilling, give it a new one (`attrs.evolve(batch)`).
    """

    query_starts: Tensor
    """`[rows + 1]`: row `r` owns the tokens from `query_starts[r]` up to `query_starts[r + 1]`.
    Every token, padding too, must have a row."""
    context_lengths: Tensor
    """`[rows]`: the positions that each row attends to, its own queries included."""
    block_tables: Tensor
    """`[rows, width]`. Entries past a row's context are never read."""
    block_size: int
    max_query_length: int
    """At least the longest row's query count. It sizes the launch without asking the device."""

    @classmethod
    def build(
        cls,
        query_lengths: Sequence[int],
        context_lengths: Sequence[int],
        block_tables: Sequence[Sequence[int]],
        block_size: int,
        device: torch.device | str = "cpu",
    ) -> Self:
        """Pack one entry per row into tensors, without waiting for the device."""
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

        def send(values: Sequence[int] | np.ndarray) -> Tensor:
            tensor = torch.as_tensor(values, dtype=torch.int32)
            if torch.device(device).type == "cuda":
                tensor = tensor.pin_memory()
            return tensor.to(device, non_blocking=True)

        return cls(
            query_starts=send([0, *accumulate(query_lengths)]),
            context_lengths=send(context_lengths),
            block_tables=send(tables),
            block_size=block_size,
            max_query_length=max(query_lengths, default=0),
        )
