"""Block tables that stay on the device, so that a step's cost does not grow with its contexts.

A request keeps a *line* from step to step. A scheduler hands over the whole table each time, but
most often it is the very tuple of the last step, and otherwise that tuple with a block more. Only
what has changed is translated and sent. A line is trusted for its content and never for its owner,
so nobody needs to say when a request ends, is preempted, or gives its id to another.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from stepcheck_kernels.arrays import send, spread
from stepcheck_reference.torch.device import zeros

Entries: TypeAlias = tuple[int | None, ...]
"""A scheduler's blocks or slots, from position 0."""


class Lines:
    """Which request has which line. A newcomer takes the one that has been idle for longest."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._lines: OrderedDict[Hashable, int] = OrderedDict()

    def assign(self, owners: Sequence[Hashable]) -> tuple[list[int], list[int]]:
        """The line of each row, and those of the lines that have changed hands."""
        if len(set(owners)) < len(owners):  # A request has two rows, perhaps with two tables.
            owners = list(enumerate(owners))
        lines, newcomers = self._lines, []
        self.count = max(self.count, len(owners))
        for owner in owners:
            if owner in lines:
                lines.move_to_end(owner)
            else:
                newcomers.append(owner)
        for owner in newcomers:
            lines[owner] = len(lines) if len(lines) < self.count else lines.popitem(last=False)[1]
        return [lines[owner] for owner in owners], [lines[owner] for owner in newcomers]


class _Held(NamedTuple):
    """A line holds `entries[first:end]`, translated."""

    entries: Entries = ()
    first: int = 0
    end: int = 0


_NOTHING = _Held()


class Tables:
    """One cache's tables, on the host and on the device."""

    def __init__(
        self,
        lines: int,
        width: int,
        block_size: int,
        translate: Callable[[Entries], list[int]],
        device: torch.device,
    ) -> None:
        self.block_size = block_size
        """1 if the entries are slots."""
        self._translate = translate
        self._held = [_NOTHING] * lines
        self._host = np.zeros((lines, width), np.int32)
        self._unsent: list[tuple[int, int, int]] = []
        """A line, its first changed entry, and how many there are."""
        self.on_device = zeros((lines, width), torch.int32, device)

    def make_room(self, lines: int, width: int) -> bool:
        """Grow to at least this size, and say whether that moved the tensor."""
        old_lines, old_width = self._host.shape
        if lines <= old_lines and width <= old_width:
            return False
        more_lines = max(0, lines - old_lines)
        more_entries = max(width - old_width, old_width) if width > old_width else 0
        self._held += [_NOTHING] * more_lines
        self._host = np.pad(self._host, ((0, more_lines), (0, more_entries)))
        self.on_device = send(self._host.copy(), self.on_device.device)
        return True

    def update(
        self, lines: list[int], tables: Sequence[Entries], firsts: list[int], ends: list[int]
    ) -> None:
        """Make each line hold `table[first:end]`. The device sees that after earlier batches."""
        for line, entries, first, end in zip(lines, tables, firsts, ends, strict=True):
            held = self._held[line]
            if entries is not held.entries or end > held.end or first < held.first:
                self._refresh(line, entries, first, end)
        if self._unsent:
            self._send()

    def slots(self, lines: np.ndarray, positions: np.ndarray) -> np.ndarray:
        size = self.block_size
        slots: np.ndarray = self._host[lines, positions // size] * size + positions % size
        return slots

    def _refresh(self, line: int, entries: Entries, first: int, end: int) -> None:
        held = self._held[line]
        kept = min(held.end, end)
        if not (held.first <= first <= kept and entries[first:kept] == held.entries[first:kept]):
            kept = first
        # In this order, an error or Ctrl-C leaves no line that claims more than it holds.
        self._held[line] = _NOTHING
        self._unsent.append((line, kept, end - kept))
        self._host[line, kept:end] = self._translate(entries[kept:end])
        self._held[line] = _Held(entries, first, end)

    def _send(self) -> None:
        lines, firsts, counts = np.array(self._unsent).T
        change, offset = spread(counts)
        places = lines[change] * self._host.shape[1] + firsts[change] + offset
        changes = send(np.stack([places, self._host.take(places)]), self.on_device.device)
        self.on_device.put_(changes[0], changes[1].int())
        self._unsent.clear()
