"""One rank's KV cache, behind the opaque addresses that a scheduler uses."""

from collections.abc import Sequence

import numpy as np
import torch
from attrs import frozen

from stepcheck_kernels import copy_blocks
from stepcheck_reference.torch.device import send
from stepcheck_reference.torch.model import Llama
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Batch, Config, Row


@frozen
class Addresses:
    """Where a batch reads and writes, in the cache's own numbering."""

    tables: np.ndarray
    """`[rows, width]`"""
    block_size: int
    """Of the tables: 1 if they list slots."""
    write_slots: np.ndarray
    """`[tokens]`"""

    def slots(self, rows: np.ndarray | int, positions: np.ndarray) -> np.ndarray:
        return _slots(self.tables, self.block_size, rows, positions)


class Frames(dict[int, int]):
    """Numbers the blocks from 0, in the order in which they are first named."""

    def __missing__(self, block: int) -> int:
        frame = self[block] = len(self)
        return frame

    def of(self, blocks: Sequence[int]) -> list[int]:
        return list(map(self.__getitem__, blocks))


class Memory:
    """It starts with room for the pool, and grows if more blocks are named, as host blocks are."""

    def __init__(self, model: Llama, config: Config) -> None:
        self._block_size = config.block_size
        self._frames = Frames()
        slots, sizes = config.num_blocks * config.block_size, model.config
        shape = sizes.num_layers, 2, slots, sizes.num_kv_heads, sizes.head_size
        self.kv = torch.zeros(shape, dtype=model.dtype, device=model.device)
        self.tokens = np.zeros(slots, np.int32)
        """The token in each slot, for drafts: after a prefix hit, no row shows the earlier ones."""

    def copy(self, copies: Sequence[tuple[int, int]]) -> None:
        if not copies:
            return
        pairs = np.array([self._frames.of(pair) for pair in copies], np.int32)
        self._make_room()
        copy_blocks(self.kv, send(pairs, self.kv.device), self._block_size)
        blocks = self.tokens.reshape(-1, self._block_size)
        for source, destination in pairs:
            blocks[destination] = blocks[source]

    def translate(self, batch: Batch, owners: np.ndarray, positions: np.ndarray) -> Addresses:
        """`owners` and `positions` give each token's row and position."""
        by_slot = any(row.blocks is None for row in batch.rows)
        block_size = 1 if by_slot else self._block_size
        lists = [self._table(row, by_slot) for row in batch.rows]
        tables = np.zeros((len(lists), max(map(len, lists))), np.int32)
        for line, table in zip(tables, lists, strict=True):
            line[: len(table)] = table
        write_slots = _slots(tables, block_size, owners, positions)
        for number, row in enumerate(batch.rows):
            if row.write_slots is not None:
                _require(row, len(row.write_slots), len(row.tokens), "write slots")
                write_slots[owners == number] = self._own(row.write_slots[: len(row.tokens)])
        self._make_room()
        return Addresses(tables, block_size, write_slots)

    def _table(self, row: Row, by_slot: bool) -> list[int]:
        end, size = row.start + len(row.tokens), self._block_size
        if row.blocks is not None:
            needed = -(-end // size)
            _require(row, len(row.blocks), needed, "blocks")
            frames = self._frames.of(row.blocks[:needed])
            return (
                [frames[at // size] * size + at % size for at in range(end)] if by_slot else frames
            )
        if row.slots is None:
            raise AdapterError(
                f"the row of request {row.request_id!r} has neither blocks nor slots; "
                "a real model can only serve an engine that shows its addresses"
            )
        _require(row, len(row.slots), end, "slots")
        return self._own(row.slots[:end])

    def _own(self, slots: Sequence[int]) -> list[int]:
        size = self._block_size
        return [self._frames[slot // size] * size + slot % size for slot in slots]

    def _make_room(self) -> None:
        blocks = len(self.tokens) // self._block_size
        if len(self._frames) > blocks:
            extra = max(len(self._frames) - blocks, blocks // 4) * self._block_size
            self.kv = torch.nn.functional.pad(self.kv, (0, 0, 0, 0, 0, extra))
            self.tokens = np.pad(self.tokens, (0, extra))


def _slots(
    tables: np.ndarray, block_size: int, rows: np.ndarray | int, positions: np.ndarray
) -> np.ndarray:
    slots: np.ndarray = tables[rows, positions // block_size] * block_size + positions % block_size
    return slots


def _require(row: Row, given: int, needed: int, what: str) -> None:
    if given < needed:
        raise ValueError(f"the row of request {row.request_id!r} has {given} {what} of {needed}")
