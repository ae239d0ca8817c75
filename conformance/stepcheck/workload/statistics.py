"""Summaries whose size does not grow with the run."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from math import exp, log

import numpy as np
from attrs import define, field

_BINS_PER_LOG = 2000
_MOST_POINTS = 240
_AT_ONCE = 4096
_PERCENT = 100

Stairs = list[tuple[float, float]]
"""A curve that is level over each interval: where that ends, and its level. The first is from 0."""


@define
class Histogram:
    """Of durations, to three digits."""

    _counts: defaultdict[int, int] = field(factory=lambda: defaultdict(int))

    def add(self, seconds: float, times: int = 1) -> None:
        self._counts[round(log(seconds or 1e-12) * _BINS_PER_LOG)] += times

    def quantile(self, share: float) -> float | None:
        """The least value that at least `share` of all do not exceed."""
        return next(self._quantiles([share]), None)

    def percentiles(self) -> Stairs:
        percents = range(1, _PERCENT + 1)
        values = self._quantiles(percent / _PERCENT for percent in percents)
        return list(zip(percents, values, strict=False))

    def _quantiles(self, shares: Iterable[float]) -> Iterator[float]:
        bins = sorted(self._counts)
        totals = list(accumulate(map(self._counts.__getitem__, bins)))
        for share in shares if bins else ():
            at = bins[bisect_left(totals, share * totals[-1])]
            yield float(f"{exp(at / _BINS_PER_LOG):.3g}")


class Series:
    """Quantities over time or steps, as means over equal intervals that widen as a run goes on."""

    def __init__(self, names: tuple[str, ...], finest: float = 0.001) -> None:
        self._names = names
        self._width = finest
        self._integrals = np.zeros((_MOST_POINTS, len(names)))
        self._spells: list[tuple[float, ...]] = []

    def add(self, start: float, seconds: float, *values: float) -> None:
        """The quantities had these values for so long. Between such spells they are 0."""
        self._spells.append((start, seconds, *values))
        if len(self._spells) == _AT_ONCE:
            self._integrate()

    def stairs(self, end: float) -> dict[str, Stairs]:
        """For each name, the mean in each interval."""
        self._integrate()
        widths = np.clip(end - self._width * np.arange(_MOST_POINTS), 0, self._width)
        used = np.flatnonzero(widths > self._width / 1000)
        ends, means = used * self._width + widths[used], self._integrals[used].T / widths[used]
        return {
            name: list(zip(ends.tolist(), values.tolist(), strict=True))
            for name, values in zip(self._names, means, strict=True)
        }

    def _integrate(self) -> None:
        if not self._spells:
            return
        starts, seconds, *quantities = np.array(self._spells).T
        self._spells.clear()
        while starts[-1] + seconds[-1] > self._width * _MOST_POINTS:
            pairs = self._integrals[::2] + self._integrals[1::2]
            self._integrals, self._width = np.vstack([pairs, 0 * pairs]), 2 * self._width
        edges = self._width * np.arange(_MOST_POINTS + 1)
        times = np.column_stack([starts, starts + seconds]).ravel()
        for place, values in enumerate(quantities):
            totals = np.column_stack([0 * values, values * seconds]).cumsum()
            self._integrals[:, place] += np.diff(np.interp(edges, times, totals))
