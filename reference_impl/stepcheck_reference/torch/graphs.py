"""Replaying a forward pass, since launching its hundreds of kernels takes longer than they run.

A graph has fixed sizes and buffers. So a batch is padded to one of few shapes, and each shape is
captured when it is first needed.
"""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from stepcheck_reference.torch.device import Work, graph_capture, send
from stepcheck_reference.torch.inputs import Inputs, Shape
from stepcheck_spec.records import Config

Forward: TypeAlias = Callable[[Shape, Tensor], Tensor]

MAX_TOKENS = 2048
"""A larger batch keeps the device busy while its kernels are launched one by one."""
MIN_CONTEXT = 1024
"""Every table has room for this many positions, so that short contexts share their graphs."""


def padded(shape: Shape, config: Config) -> Shape:
    """The shape of the graph that serves a batch."""
    tokens = _bucket(shape.tokens)
    # Attention is tiled by the longest row, so decodes, with drafts or not, get their own graphs.
    limits = 1, 1 + config.draft_tokens, tokens
    longest = min(limit for limit in limits if limit >= shape.longest_row)
    spare_rows = -(-tokens // longest)
    rows = min(tokens, max(config.max_batch_requests, shape.rows) + spare_rows)
    width = _power_of_two(max(shape.table_width, MIN_CONTEXT // shape.block_size))
    return Shape(tokens, rows, longest, width, shape.block_size)


def _bucket(tokens: int) -> int:
    """Powers of two up to 64, and then also the sizes halfway between them."""
    step = _power_of_two(tokens) // (4 if tokens > 64 else 1)
    return tokens + -tokens % step


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Graphs:
    """Runs `forward` from a graph where the device has them, and otherwise directly."""

    def __init__(self, forward: Forward, config: Config, device: torch.device) -> None:
        self._forward, self._config, self._device = forward, config, device
        self._capture = graph_capture(device)
        self._graphs: dict[Shape, tuple[Tensor, Work]] = {}

    def run(self, inputs: Inputs) -> Tensor:
        """The hidden states, with padding after them. The next run may overwrite them."""
        shape = Shape.of(inputs)
        if self._capture is None or shape.tokens > MAX_TOKENS:
            return self._forward(shape, send(shape.pack(inputs), self._device))
        shape = padded(shape, self._config)
        packed = send(shape.pack(inputs), self._device)
        if shape not in self._graphs:
            # A capture may run the batch, which is harmless: the replay writes the same KV again.
            self._graphs[shape] = packed, self._capture(lambda: self._forward(shape, packed))
        buffer, replay = self._graphs[shape]
        buffer.copy_(packed)
        return replay()
