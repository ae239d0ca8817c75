"""See which blocks the engine has copied, from its memory and not from its bookkeeping."""

from itertools import count

import numpy as np
import torch


class CopyWatcher:
    """Each forward pass stamps the blocks that it writes. A stamp that moves has been copied."""

    def __init__(self, device: torch.Tensor, host: torch.Tensor, bytes_per_block: int) -> None:
        self._device, self._host = (
            memory.numpy().view(np.int64)[:: bytes_per_block // 8] for memory in (device, host)
        )
        self._stamps = count(1)
        self._seen = self._read()

    def stamp(self, blocks: set[int]) -> None:
        for block in blocks:
            self._device[block] = self._seen[block] = next(self._stamps)

    def copies(self) -> list[tuple[int, int]]:
        """Those since the last call. Host blocks are numbered after the device's.

        Their order is not known, so each goes through a spare block and all read before any writes.
        """
        before, self._seen = self._seen, self._read()
        moves = [
            (before.index(stamp), block)
            for block, stamp in enumerate(self._seen)
            if stamp != before[block]
        ]
        spare = len(before)
        reads = [(source, spare + block) for source, block in moves]
        return reads + [(spare + block, block) for _, block in moves]

    def _read(self) -> list[int]:
        return [*self._device.tolist(), *self._host.tolist()]
