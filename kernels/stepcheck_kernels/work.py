"""Attention's work, as a list of about equal items, so that no program keeps the others waiting.

One row may have a thousand times the context of the next. So the host adds up the turns of all
tiles, and cuts each tile that has more than its share into *parts* of its context. Every item runs
once for each KV head. The longest come first, and the card deals them out as programs end.
"""

import math
from typing import Self

import numpy as np
import torch
from attrs import frozen
from torch import Tensor

from stepcheck_kernels.arrays import send, spread
from stepcheck_kernels.tiling import Tiling

FIELDS = "line", "first_lane", "end_lane", "shift", "start", "end", "part", "first_part", "parts"
"""An item shows positions `start` to `end` of a `line` of the block tables to some lanes. Token `t`
of the batch is at position `t + shift`. If its tile has several `parts`, their results are numbered
from `first_part` on. An item of zeros does nothing."""

CUTS = 2
"""Items to an even share. With one, the last few items would run on a card that is nearly idle."""
WORTHWHILE_TURNS = 8
"""A part costs a few turns to start and to merge, so only an idle card gets shorter ones."""
FEWEST_TURNS = 2


@frozen(eq=False)
class WorkList:
    """On the device. A CUDA graph may be replayed after refilling `items`."""

    tiling: Tiling
    items: Tensor
    """`[count, len(FIELDS)]`"""
    arrivals: Tensor
    """`[most_parts * kv_heads]` zeros. The kernel counts finished parts here, and clears them."""

    @classmethod
    def send(cls, tiling: Tiling, items: np.ndarray, device: torch.device) -> Self:
        counters = most_parts(tiling) * tiling.heads.kv_count
        return cls(tiling, send(items, device), send(np.zeros(counters, np.int32), device))


def list_work(
    tiling: Tiling,
    query_lengths: np.ndarray,
    context_lengths: np.ndarray,
    lines: np.ndarray,
    window: int | None,
) -> np.ndarray:
    """The items of a batch. The arrays have an entry for each row."""
    group, query_ends = tiling.heads.group, query_lengths.cumsum()
    row, place = spread(-(-query_lengths * group // tiling.lanes))
    first_lane = (query_ends - query_lengths)[row] * group + place * tiling.lanes
    end_lane = np.minimum(first_lane + tiling.lanes, query_ends[row] * group)
    shift = (context_lengths - query_ends)[row]
    end = np.maximum((end_lane - 1) // group + shift + 1, 0)
    start = np.maximum(first_lane // group + shift - window + 1, 0) if window else 0 * end
    turns = -((start - end) // tiling.positions)

    parts = np.maximum(-(-turns // _longest_part(tiling, int(turns.sum()))), 1)
    stored = np.where(parts > 1, parts, 0)
    first_part = stored.cumsum() - stored
    tile, part = spread(parts)
    first_turn, end_turn = (turns[tile] * each // parts[tile] for each in (part, part + 1))
    columns = (
        lines[row][tile],
        first_lane[tile],
        end_lane[tile],
        shift[tile],
        start[tile] + first_turn * tiling.positions,
        np.minimum(start[tile] + end_turn * tiling.positions, end[tile]),
        first_part[tile] + part,
        first_part[tile],
        parts[tile],
    )
    longest_first = np.argsort(first_turn - end_turn, kind="stable")
    return np.array(columns, np.int32).T.take(longest_first, axis=0)


def _longest_part(tiling: Tiling, turns: int) -> int:
    """At most twice an even share, unless that is less than `FEWEST_TURNS`."""
    share = turns * tiling.heads.kv_count / tiling.programs
    return max(math.ceil(share / CUTS), min(WORTHWHILE_TURNS, int(2 * share)), FEWEST_TURNS)


def most_items(tiling: Tiling, tokens: int, rows: int) -> int:
    """For any batch of this size: a row rounds up by one tile, and the cuts add the rest."""
    return tokens * tiling.heads.group // tiling.lanes + rows + _most_cuts(tiling)


def most_parts(tiling: Tiling) -> int:
    """Over all tiles that are cut. At worst, each cut makes two."""
    return 2 * _most_cuts(tiling)


def _most_cuts(tiling: Tiling) -> int:
    return CUTS * -(-tiling.programs // tiling.heads.kv_count)
