"""The KV itself, behind the opaque block ids that a scheduler uses."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from stepcheck_kernels import copy_blocks
from stepcheck_kernels.arrays import send
from stepcheck_reference.torch.device import zeros
from stepcheck_reference.torch.errors import FitError
from stepcheck_reference.torch.model import Llama

GIB = 2**30


class Frames(dict[int, int]):
    """Numbers the blocks from 0, in the order in which they are first named."""

    def __missing__(self, block: int) -> int:
        frame = self[block] = len(self)
        return frame


class Pool:
    """Each block gets a *frame* of slots. If more are named, as host blocks are, the pool grows.

    Caches that share a pool share its frames, so a write by one spoils what another had there.
    """

    def __init__(self, model: Llama, layers: int, blocks: int, frame_size: int) -> None:
        """`frame_size` is a multiple of every block size in use."""
        self.frames = Frames()
        self.frame_size = frame_size
        self._model, self._layers = model, layers
        self._allocate(blocks)

    def blocks(self, ids: Iterable[int], block_size: int) -> list[int]:
        """A scheduler's blocks, in the numbering of `kv`."""
        frames, stride = self.frames, self.frame_size // block_size
        return [frames[block] * stride for block in ids]

    def slots(self, ids: Iterable[int | None], block_size: int) -> list[int]:
        """A scheduler's slots, in the numbering of `kv`. None, which is nowhere, becomes -1."""
        frames, size = self.frames, self.frame_size
        return [
            -1 if slot is None else frames[slot // block_size] * size + slot % block_size
            for slot in ids
        ]

    def make_room(self) -> bool:
        """Grow to hold all the blocks named so far, and say whether that moved the tensors."""
        kv, tokens = self.kv, self.tokens
        blocks = len(tokens) // self.frame_size
        if len(self.frames) <= blocks:
            return False
        self._allocate(max(len(self.frames), blocks + blocks // 4))
        self.kv[:, :, : len(tokens)], self.tokens[: len(tokens)] = kv, tokens
        return True

    def copy(self, pairs: Sequence[Sequence[int]], size: int) -> None:
        """Copy runs of `size` slots, in order. The pairs count in such runs."""
        copies = send(np.array(pairs, np.int32), self.kv.device)
        copy_blocks(self.kv, copies, size)
        copy_blocks(self.tokens, copies, size)

    def _allocate(self, blocks: int) -> None:
        model, slots = self._model, blocks * self.frame_size
        shape = self._layers, 2, slots, model.config.num_kv_heads, model.config.head_size
        try:
            kv = zeros(shape, model.dtype, model.device)
            tokens = zeros((slots, 1, 1), torch.int32, model.device)
        except (MemoryError, torch.OutOfMemoryError) as error:
            raise FitError(
                f"a pool of {blocks:,} blocks of {self.frame_size:,} takes "
                f"{math.prod(shape) * model.dtype.itemsize / GIB:,.1f} GiB, "
                f"which cannot be allocated on {model.device}; ask for fewer blocks"
            ) from error
        self.kv = kv
        self.tokens = tokens
        """The token in each slot, shaped as a cache: after a prefix hit, no row shows them all."""
