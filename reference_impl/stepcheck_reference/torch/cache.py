"""One cache of a scheduler: from the addresses in its rows to the slots of a pool."""

from collections.abc import Sequence
from functools import partial
from typing import cast

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from stepcheck_kernels.arrays import send
from stepcheck_reference.torch.addresses import Addressed, require, slots_of, stage_rings, tables_in
from stepcheck_reference.torch.layout import CacheLayout
from stepcheck_reference.torch.pool import Pool
from stepcheck_reference.torch.rows import Rows
from stepcheck_reference.torch.tables import Entries, Tables
from stepcheck_spec.records import Row


@frozen(eq=False)
class Addresses:
    """Where a batch reads and writes one cache, in its pool's numbering."""

    tables: Tables
    write_slots: np.ndarray
    """`[tokens]`"""
    staged: list[list[int]]
    """Pairs of slots, to be copied after the forward pass."""


class PagedCache:
    def __init__(self, layout: CacheLayout, pool: Pool, lines: int, max_length: int) -> None:
        self.layout, self.pool = layout, pool
        self.moves = 0
        """How often its tensors have been replaced by larger ones."""
        self._lines = lines
        self._max_length = min(max_length, layout.num_blocks * layout.block_size)
        self._tables: dict[int, Tables] = {}

    def translate(self, rows: Rows, lines: list[int]) -> Addresses:
        """Bring the rows' lines up to date, and find where their tokens go."""
        layout = self.layout
        given: Sequence[Addressed] = rows.records
        staged = []
        if layout.place is not None:
            given = own = tables_in(rows.records, layout.place)
            pairs = stage_rings(rows.records, own, layout.block_size)
            staged = [self.pool.slots(pair, layout.block_size) for pair in pairs]

        tables = self._update_tables(rows, lines, given)
        write_slots = tables.slots(np.array(lines, np.int64)[rows.owners], rows.positions)
        for number, each in enumerate(given):
            if each.write_slots is not None:
                write_slots[rows.owners == number] = self._write_slots(rows.records[number], each)
        self.moves += self.pool.make_room()
        return Addresses(tables, write_slots, staged)

    def contexts(self, tables: Tables, lines: np.ndarray, lengths: np.ndarray) -> Tensor:
        """The first tokens of some lines, on the device. Each repeats its last to fill its row."""
        device, size = tables.on_device.device, tables.block_size
        own_lines, own_lengths = send(np.stack([lines, lengths]), device)[:, :, None]
        positions = torch.arange(int(lengths.max()), device=device).minimum(own_lengths - 1)
        slots = tables.on_device[own_lines, positions // size] * size + positions % size
        return self.pool.tokens.flatten()[slots]

    def _update_tables(self, rows: Rows, lines: list[int], given: Sequence[Addressed]) -> Tables:
        """One row without blocks makes the whole batch go by slots."""
        span, size = self.layout.span, self.layout.block_size
        blocks = [each.blocks for each in given]
        entries, unit = cast(list[Entries], blocks), "blocks"
        if None in blocks:
            entries = [slots_of(*pair, size) for pair in zip(rows.records, given, strict=True)]
            size, unit = 1, "slots"
        firsts = np.maximum(rows.starts - span + 1, 0) // size if span else 0 * rows.starts
        ends = -(-rows.ends // size)
        for number in np.flatnonzero(np.array(list(map(len, entries))) < ends).tolist():
            require(rows.records[number], len(entries[number]), ends[number], unit)
        tables = self._tables_of(size)
        self.moves += tables.make_room(max(lines, default=0) + 1, ends.max(initial=0))
        tables.update(lines, entries, firsts.tolist(), ends.tolist())
        return tables

    def _tables_of(self, block_size: int) -> Tables:
        if block_size not in self._tables:
            width = -(-self._max_length // block_size)
            translate = partial(_translate, self.pool, self.layout.block_size, block_size == 1)
            device = self.pool.kv.device
            self._tables[block_size] = Tables(self._lines, width, block_size, translate, device)
        return self._tables[block_size]

    def _write_slots(self, row: Row, given: Addressed) -> list[int]:
        slots = given.write_slots or ()
        require(row, len(slots), len(row.tokens), "write slots")
        return self.pool.slots(slots[: len(row.tokens)], self.layout.block_size)


def _translate(pool: Pool, block_size: int, by_slot: bool, entries: Entries) -> list[int]:
    if None in entries:
        raise ValueError("a row has no address for a position that it reads")
    translate = pool.slots if by_slot else pool.blocks
    return translate(cast(tuple[int, ...], entries), block_size)
