"""Replaying a forward pass, since launching its hundreds of kernels takes longer than they run.

A graph has fixed sizes and buffers. So a batch is padded to one of few shapes, and each shape is
captured once. No shape depends on the contexts, which only the tables and the work list know.
"""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from stepcheck_kernels.arrays import power_of_two, send
from stepcheck_kernels.tiling import Card, Heads, choose_tiling
from stepcheck_reference.torch.device import Work, graph_capture
from stepcheck_reference.torch.inputs import Shape, View
from stepcheck_spec.records import Config

Forward: TypeAlias = Callable[[Shape, Tensor], Tensor]

MAX_TOKENS = 2048
"""A larger batch keeps the device busy while its kernels are launched one by one."""
FREE_TOKENS = 64
CHEAP_TOKENS = 256
"""A product with fewer rows than these mostly waits for its weights, so padding costs little."""


class Graphs:
    """Runs a forward pass from a graph where the device has them, and otherwise directly."""

    def __init__(self, config: Config, heads: Heads, device: torch.device) -> None:
        self._config, self._heads, self._device = config, heads, device
        self._card = Card.of(device)
        self._capture = graph_capture(device)
        self._graphs: dict[Shape, tuple[Tensor, Work]] = {}

    def shape(self, tokens: int, rows: int, longest_row: int, views: tuple[View, ...]) -> Shape:
        """In which a batch of these sizes runs."""
        if self._replays(tokens):
            tokens = _bucket(tokens)
            rows = min(tokens, max(self._config.max_batch_requests, rows))
            # Any tiling gives the right result. Only decodes get graphs with tilings of their own.
            decode = 1 if longest_row == 1 else 1 + self._config.draft_tokens
            decodes = longest_row <= decode and tokens <= _bucket(rows * decode)
            longest_row = min(decode, tokens) if decodes else tokens
        return Shape(tokens, rows + 1, choose_tiling(self._heads, longest_row, self._card), views)

    def all_shapes(self, views: tuple[View, ...]) -> Iterator[Shape]:
        """That a batch within the limits may replay. The largest come first, to share memory."""
        most = min(self._config.max_batch_tokens, MAX_TOKENS) if self._capture else 0
        for tokens in sorted({_bucket(tokens) for tokens in range(1, most + 1)}, reverse=True):
            longest_rows = tokens, 1 + self._config.draft_tokens, 1
            yield from dict.fromkeys(self.shape(tokens, 1, each, views) for each in longest_rows)

    def run(self, forward: Forward, shape: Shape, inputs: np.ndarray) -> Tensor:
        """The hidden states, with padding after them. The next run may overwrite them."""
        packed = send(inputs, self._device)
        if not (self._capture and self._replays(shape.tokens)):
            return forward(shape, packed)
        if shape not in self._graphs:
            # A capture may run the batch, which is harmless: the replay writes the same KV again.
            self._graphs[shape] = packed, self._capture(lambda: forward(shape, packed))
        buffer, replay = self._graphs[shape]
        buffer.copy_(packed)
        return replay()

    def _replays(self, tokens: int) -> bool:
        return self._capture is not None and tokens <= MAX_TOKENS


def _bucket(tokens: int) -> int:
    """Powers of two while padding is free, then two sizes to a doubling, and then four."""
    steps = 1 if tokens <= FREE_TOKENS else 4 if tokens <= CHEAP_TOKENS else 8
    return tokens + -tokens % (power_of_two(tokens) // steps)
