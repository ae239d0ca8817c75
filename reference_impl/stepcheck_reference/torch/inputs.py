"""A batch as one array of integers, so that it reaches the device in one copy."""

from itertools import accumulate
from typing import Self, TypeVar

import numpy as np
from attrs import frozen
from torch import Tensor

from stepcheck_kernels import RaggedBatch
from stepcheck_reference.torch.memory import Addresses

Array = TypeVar("Array", np.ndarray, Tensor)

ALIGNMENT = 4
"""Of each part of the array, in int32s. Triton compiles anew for a pointer off 16 bytes."""


@frozen
class Inputs:
    """What the layers need to know about a batch, on the host."""

    tokens: np.ndarray
    positions: np.ndarray
    query_lengths: np.ndarray
    context_lengths: np.ndarray
    addresses: Addresses


@frozen
class Shape:
    """The sizes of a forward pass. A batch may be padded to a larger shape than its own."""

    tokens: int
    rows: int
    longest_row: int
    table_width: int
    block_size: int

    @classmethod
    def of(cls, inputs: Inputs) -> Self:
        rows, width = inputs.addresses.tables.shape
        longest = int(inputs.query_lengths.max())
        return cls(len(inputs.tokens), rows, longest, width, inputs.addresses.block_size)

    def pack(self, inputs: Inputs) -> np.ndarray:
        """Spare tokens are written nowhere, and are dealt out to rows without a context."""
        packed = np.zeros(self._offsets()[-1], np.int32)
        tokens, positions, slots, starts, contexts, tables = self._parts(packed)
        count, (rows, width) = len(inputs.tokens), inputs.addresses.tables.shape
        tokens[:count], positions[:count] = inputs.tokens, inputs.positions
        slots[:count], slots[count:] = inputs.addresses.write_slots, -1
        starts[1 : rows + 1] = inputs.query_lengths.cumsum()
        spare_starts = count + self.longest_row * np.arange(self.rows + 1 - rows)
        starts[rows:] = spare_starts.clip(max=self.tokens)
        contexts[:rows] = inputs.context_lengths
        tables.reshape(self.rows, -1)[:rows, :width] = inputs.addresses.tables
        return packed

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor, Tensor, RaggedBatch]:
        """Views of the tokens, their positions, their write slots and the rows."""
        tokens, positions, slots, starts, contexts, tables = self._parts(packed)
        tables = tables.view(self.rows, -1)
        rows = RaggedBatch(starts, contexts, tables, self.block_size, self.longest_row)
        return tokens, positions, slots, rows

    def _sizes(self) -> list[int]:
        return [self.tokens] * 3 + [self.rows + 1, self.rows, self.rows * self.table_width]

    def _offsets(self) -> list[int]:
        return [0, *accumulate(size + -size % ALIGNMENT for size in self._sizes())]

    def _parts(self, packed: Array) -> list[Array]:
        parts = zip(self._offsets(), self._sizes(), strict=False)
        return [packed[offset : offset + size] for offset, size in parts]
