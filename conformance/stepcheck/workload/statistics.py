"""Summaries whose size does not grow with the run."""

from collections import Counter
from itertools import accumulate

import numpy as np
from attrs import define, field

_MOST_POINTS = 240


@define
class Histogram:
    """Of durations, each rounded to three digits."""

    _counts: Counter[float] = field(factory=Counter)

    def add(self, seconds: float, times: int = 1) -> None:
        self._counts[float(f"{seconds:.3g}")] += times

    def quantile(self, share: float) -> float | None:
        """The least value that at least `share` of all do not exceed."""
        values, goal = sorted(self._counts), share * self._counts.total()
        totals = zip(values, accumulate(map(self._counts.__getitem__, values)), strict=True)
        return next((value for value, total in totals if total >= goal), None)


@define
class Series:
    """Quantities over time, as means over equal intervals that widen as the run goes on."""

    names: tuple[str, ...]
    _width: float = 0.05
    _sums: dict[int, list[float]] = field(factory=dict)

    def add(self, start: float, seconds: float, *values: float) -> None:
        """The quantities had these values for so long."""
        while start + seconds > self._width * _MOST_POINTS:
            self._widen()
        end = start + seconds
        for at in range(int(start / self._width), int(end / self._width) + 1):
            part = min(end, (at + 1) * self._width) - max(start, at * self._width)
            self._add(at, [value * part for value in values])

    def points(self, end: float) -> dict[str, list[tuple[float, float]]]:
        """For each name, the middle of each interval and the mean in it."""
        starts = np.arange(0, end, self._width)
        widths = np.minimum(self._width, end - starts)
        sums = [self._sums.get(at, [0.0] * len(self.names)) for at in range(len(starts))]
        return {
            name: [
                (float(start + width / 2), float(each[place] / width))
                for start, width, each in zip(starts, widths, sums, strict=True)
                if width > 0
            ]
            for place, name in enumerate(self.names)
        }

    def _add(self, at: int, amounts: list[float]) -> None:
        sums = self._sums.get(at)
        self._sums[at] = [a + b for a, b in zip(sums, amounts, strict=True)] if sums else amounts

    def _widen(self) -> None:
        sums, self._sums, self._width = self._sums, {}, 2 * self._width
        for at, amounts in sums.items():
            self._add(at // 2, amounts)
