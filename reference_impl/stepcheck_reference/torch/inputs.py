"""A batch as one array of integers, so that it reaches the device in one copy."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from attrs import frozen
from torch import Tensor

from stepcheck_kernels import RaggedBatch
from stepcheck_kernels.tiling import Tiling
from stepcheck_kernels.work import FIELDS, WorkList, list_work, most_items, most_parts
from stepcheck_reference.torch.rows import Rows
from stepcheck_reference.torch.tables import Tables

ALIGNMENT = 4
"""Of each part of the array, in int32s. Triton compiles anew for a pointer off 16 bytes."""


class View(NamedTuple):
    """How some layers see a batch. All with the same cache and window share one work list."""

    tables: Tables
    window: int | None


@frozen
class Shape:
    """All that a CUDA graph fixes. A batch may be padded to a larger shape than its own."""

    tokens: int
    rows: int
    """At least one more than the batch has, which takes the spare tokens."""
    tiling: Tiling
    views: tuple[View, ...]

    def pack(self, rows: Rows, lines: list[int], write_slots: Sequence[np.ndarray]) -> np.ndarray:
        """`write_slots` are by view. Spare tokens are written nowhere, and have no context."""
        packed = np.zeros(self._offsets()[-1], np.int32)
        parts = (packed[place] for place in self._places())
        tokens, positions, starts, contexts, own_lines, _, *by_view = parts
        count, used = len(rows.tokens), len(lines)
        tokens[:count], positions[:count] = rows.tokens, rows.positions
        starts[1 : used + 1], starts[used + 1 :] = (rows.ends - rows.starts).cumsum(), self.tokens
        contexts[:used], own_lines[:used] = rows.ends, lines
        lengths = starts[1:] - starts[:-1]
        views = zip(self.views, write_slots, by_view[::2], by_view[1::2], strict=True)
        for view, given_slots, slots, items in views:
            slots[:count], slots[count:] = given_slots, -1
            work = list_work(self.tiling, lengths, contexts, own_lines, view.window)
            items[: work.size] = work.ravel()
        return packed

    def unpack(self, packed: Tensor) -> tuple[Tensor, Tensor, list[tuple[Tensor, RaggedBatch]]]:
        """The tokens, their positions, and for each view the write slots and the rows."""
        parts = (packed[place] for place in self._places())
        tokens, positions, starts, contexts, lines, arrivals, *by_view = parts

        def rows(view: View, items: Tensor) -> RaggedBatch:
            work = WorkList(self.tiling, items.view(-1, len(FIELDS)), arrivals)
            tables, size = view.tables.on_device, view.tables.block_size
            return RaggedBatch(starts, contexts, lines, tables, size, view.window, lambda _: work)

        batches = map(rows, self.views, by_view[1::2])
        return tokens, positions, list(zip(by_view[::2], batches, strict=True))

    def _sizes(self) -> list[int]:
        arrivals = most_parts(self.tiling) * self.tiling.heads.kv_count
        items = most_items(self.tiling, self.tokens, self.rows) * len(FIELDS)
        shared = [self.tokens, self.tokens, self.rows + 1, self.rows, self.rows, arrivals]
        return shared + [self.tokens, items] * len(self.views)

    def _offsets(self) -> list[int]:
        return [0, *accumulate(size + -size % ALIGNMENT for size in self._sizes())]

    def _places(self) -> list[slice]:
        parts = zip(self._offsets(), self._sizes(), strict=False)
        return [slice(offset, offset + size) for offset, size in parts]
