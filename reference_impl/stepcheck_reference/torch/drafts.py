"""Prompt-lookup speculation: text tends to repeat itself.

The guess is what last followed the longest match of a context's end. To find that without a search,
each line (see `tables`) keeps its tokens, and hash tables of where each run of 1, 2 and 3 tokens
last ended. A step adds its few new runs, for all rows at once. Every hit is checked against the
tokens, so a stale entry does no harm, and a collision only forgets the older run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import TypeAlias

import numpy as np
from torch import Tensor

from stepcheck_kernels.arrays import spread
from stepcheck_reference.torch.device import Download
from stepcheck_reference.torch.rows import Rows
from stepcheck_spec.records import Config

Propose: TypeAlias = Callable[[Sequence[Sequence[int]]], list[list[int]]]
"""From the tokens that each row of a batch kept to its next drafts."""

LONGEST_MATCH = 3
BACK = np.arange(LONGEST_MATCH)
BUCKET_BITS = 15
"""For each line and length of run, which comes to 384 KiB a line."""
MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)

PROGRESS = np.dtype([(name, np.int64) for name in ("launched", "known", "indexed", "batch")])
"""Of a line: where its last row's own tokens ended, how many tokens it has with that row's answer,
how many of those end a run in the index, and the number of that row's batch."""


class Drafter:
    def __init__(self, config: Config, lines: int) -> None:
        self._count = config.draft_tokens
        self._tokens = np.zeros((lines, 0), np.int32)
        self._index = np.zeros((lines, LONGEST_MATCH, 1 << BUCKET_BITS), np.int32)
        self._progress = np.zeros(lines, PROGRESS)
        self._prefixes: dict[int, Download] = {}
        """By line: the tokens before its first row, on their way from the device."""
        self._batches = 0

    def forget(self, lines: list[int]) -> None:
        """These lines have new owners."""
        self._make_room(max(lines, default=0) + 1, 0)
        self._progress[lines] = 0
        for line in lines:
            self._prefixes.pop(line, None)

    def note(
        self, rows: Rows, lines: np.ndarray, contexts: Callable[[np.ndarray, np.ndarray], Tensor]
    ) -> Propose:
        """Take in a batch at its launch. `contexts` gives the first tokens of some of its rows."""
        self._make_room(0, rows.ends.max() + 1)
        self._batches += 1
        before = self._progress[lines]
        # After a prefix hit or a preemption, a row does not follow on from its line's last.
        follows = (before["launched"] <= rows.starts) & (rows.starts <= before["known"])
        for row in np.flatnonzero(~follows):
            prefix = contexts(np.array([row]), rows.starts[[row]])
            self._prefixes[lines[row]] = Download(prefix[0])
        self._tokens[lines[rows.owners], rows.positions] = rows.tokens
        ends = rows.ends - rows.drafts
        self._progress["indexed"][lines] = np.minimum(before["indexed"], rows.starts) * follows
        self._progress["launched"][lines] = self._progress["known"][lines] = ends
        self._progress["batch"][lines] = self._batches
        return partial(self._propose, lines, self._batches)

    def _propose(
        self, lines: np.ndarray, batch: int, kept: Sequence[Sequence[int]]
    ) -> list[list[int]]:
        # The contract asks for drafts in any case. A line that has moved on just repeats its token.
        guesses = np.array([tokens[-1] for tokens in kept])[:, None].repeat(self._count, axis=1)
        current = np.flatnonzero(self._progress["batch"][lines] == batch)
        self._extend(lines[current], [kept[row] for row in current.tolist()])
        guesses[current] = self._look_up(lines[current])
        proposals: list[list[int]] = guesses.tolist()
        return proposals

    def _extend(self, lines: np.ndarray, kept: Sequence[Sequence[int]]) -> None:
        """Append tokens, and index every run but those that end at a line's last token."""
        for line in self._prefixes.keys() & lines.tolist():
            prefix = self._prefixes.pop(line).wait()
            self._tokens[line, : len(prefix)] = prefix
        progress, counts = self._progress[lines], np.array(list(map(len, kept)), np.int64)
        owner, offset = spread(counts)
        self._tokens[lines[owner], progress["known"][owner] + offset] = list(chain(*kept))
        known = progress["known"] + counts

        owner, offset = spread(known - 1 - progress["indexed"])
        own, ends = lines[owner, None], (progress["indexed"][owner] + offset)[:, None]
        self._index[own, BACK, _buckets(self._runs(own, ends))] = ends
        self._progress["known"][lines], self._progress["indexed"][lines] = known, known - 1

    def _look_up(self, lines: np.ndarray) -> np.ndarray:
        own, last = lines[:, None], self._progress["known"][lines, None] - 1
        wanted = self._runs(own, last)
        ends = np.minimum(self._index[own, BACK, _buckets(wanted)], last)
        agree = self._runs(own[..., None], ends[..., None]) == wanted[:, None]
        matched = agree.cumprod(axis=2).sum(axis=2) * (ends < last)
        longest = matched.max(axis=1, keepdims=True)
        latest = (ends * (matched == longest)).max(axis=1, keepdims=True)
        # A match near the end is taken as a cycle, and no match as a cycle of the last token.
        first = np.where(longest > 0, latest + 1, last)
        guesses: np.ndarray = self._tokens[own, first + np.arange(self._count) % (last + 1 - first)]
        return guesses

    def _runs(self, lines: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The tokens up to each end, newest first, along the last axis. Before the start are -1."""
        positions = ends - BACK
        return np.where(positions < 0, -1, self._tokens[lines, np.maximum(positions, 0)])

    def _make_room(self, lines: int, length: int) -> None:
        if (more := lines - len(self._progress)) > 0:
            self._tokens = np.pad(self._tokens, ((0, more), (0, 0)))
            self._index = np.pad(self._index, ((0, more), (0, 0), (0, 0)))
            self._progress = np.append(self._progress, np.zeros(more, PROGRESS))
        if length > (old := self._tokens.shape[1]):
            tokens = np.zeros((len(self._tokens), 2 * length), np.int32)
            tokens[:, :old], self._tokens = self._tokens, tokens


def _buckets(runs: np.ndarray) -> np.ndarray:
    """Of the newest 1, 2 and 3 tokens of each run."""
    hashes = (runs.astype(np.uint64) * MULTIPLIERS).cumsum(axis=-1)
    buckets: np.ndarray = hashes >> np.uint64(64 - BUCKET_BITS)
    return buckets.astype(np.int64)


def verify(drafts: Sequence[int], sampled: tuple[int, ...]) -> tuple[int, ...]:
    """Keep the sampled tokens up to the first that its draft missed.

    Each kept token is the one that plain decoding would have drawn, at any temperature.
    """
    for at, draft in enumerate(drafts):
        if draft != sampled[at]:
            return sampled[: at + 1]
    return sampled
