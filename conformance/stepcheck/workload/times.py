"""A column of arrival times: dates, or numbers whose unit has to be found out.

A wrong unit makes every figure wrong by a factor of 1,000, and nothing else shows it. So the unit
comes from the first of these that has one, and the last two are held against the numbers:

1. The user.
2. The size of the numbers, if they count from 1970. No two units share a size there.
3. The name of the column, as in `when_ms`.
4. The format.
"""

import math
import re
from typing import Any, NamedTuple

import numpy as np

from stepcheck.workload.dates import Dates
from stepcheck.workload.names import key, words
from stepcheck.workload.values import number

MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3, "d": 86_400e6}
"""Days are how a spreadsheet stores a date."""
UNIT_WORDS = {
    **dict.fromkeys(("ns", "nsec", "nano", "nanos", "nanoseconds"), "ns"),
    **dict.fromkeys(("us", "\u03bcs", "usec", "micro", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ms", "msec", "milli", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("s", "sec", "secs", "seconds"), "s"),
}
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_YEAR_2015, _YEAR_2040 = 1.42e9, 2.21e9
_TOO_LARGE_FOR_AN_OFFSET = 1e9
_LARGEST = 1e20
_ENOUGH_FOR_A_RATE = 20
_MOSTLY_IN_ORDER = 0.2
"""The share of rows that may go against the others' order, in a column that is only a guess."""
_ROUNDED = re.compile(r"\d([.,]\d{1,5})?E\+(09|1\d)", re.IGNORECASE)
"""What a spreadsheet leaves of a long number: 1.77236E+12."""

Stamp = tuple[int, float]
"""A date's hour and the microseconds since, or 0 and a number."""


class Assumption(NamedTuple):
    """A format's unit, and what its times look like in it."""

    format: str
    unit: str
    whole: bool = False
    gaps: tuple[float, float] = (0, math.inf)
    """The least and the most mean time between two requests that is credible, in seconds."""


class Times:
    def __init__(
        self,
        column: str,
        separator: str | None,
        unit: str | None,
        assumed: Assumption | None,
        day_first: bool | None,
        is_guess: bool,
    ) -> None:
        """`is_guess` says that neither the user nor a format has named the column."""
        self.dates = Dates(day_first)
        self._column, self._separator, self._unit, self._assumed = column, separator, unit, assumed
        self._has_dates = False
        self._numbers = 0
        self._least, self._most = math.inf, -math.inf
        self._fraction: float | None = None
        self._is_guess, self._latest = is_guess, math.nan
        self._rises = self._falls = 0

    def read(self, line: int, cell: Any) -> Stamp:
        is_text = isinstance(cell, str)
        value = None if is_text and ":" in cell else number(cell, self._separator, whole=False)
        if value is None and is_text and not self._numbers:
            self._has_dates = True
            return self.dates.split(line, cell.strip())
        if self._has_dates or (value is None and self._numbers):
            raise ValueError(f"{self._column} is {cell!r:.40}, unlike the times above it")
        if value is None or abs(value) > _LARGEST:
            raise ValueError(f"{self._column} is {cell!r:.40}, which is no time")
        if is_text and _ROUNDED.fullmatch(cell):
            raise ValueError(
                f"{self._column} is {cell!r}, which a spreadsheet has rounded; save all its digits"
            )
        self._numbers += 1
        self._least, self._most = min(self._least, value), max(self._most, value)
        self._rises += value > self._latest
        self._falls += value < self._latest
        self._latest = value
        if not value.is_integer():
            self._fraction = value
        return 0, value

    def unit(self) -> tuple[str, str]:
        """The unit, or `date`, and how it is known."""
        if self._has_dates:
            return "date", "as dates"
        if self._unit:
            return self._unit, f"in {self._unit}"
        named = _unit_in(self._column)
        for unit, ticks in _PER_SECOND.items():
            if _YEAR_2015 * ticks <= self._least and self._most <= _YEAR_2040 * ticks:
                if named not in (None, unit):
                    raise self._unsure(f"is named for {named}, but looks like {unit} since 1970")
                return unit, f"in {unit} since 1970"
        if self._is_guess and min(self._rises, self._falls) > _MOSTLY_IN_ORDER * self._numbers:
            raise ValueError(
                f"{self._column} goes up and down, as a latency would; if it has the arrivals, "
                "name it with --time-column, and if no column has, use --rate or --all-at-once"
            )
        if named:
            return named, f"in {named}"
        if not self._assumed:
            raise self._unsure(f"has numbers from {self._least:.15g} to {self._most:.15g}")
        self._check(self._assumed)
        return self._assumed.unit, f"in {self._assumed.unit}"

    def microseconds(self, stamps: list[Stamp]) -> np.ndarray:
        """After the earliest."""
        hours, rest = np.array(stamps).T
        if self._has_dates:
            starts = np.array(self.dates.hours())
            rest += (starts - starts.min())[hours.astype(int)]
            return np.asarray(rest - rest.min())
        return np.asarray((rest - rest.min()) * MICROSECONDS_IN[self.unit()[0]])

    def _check(self, assumed: Assumption) -> None:
        usual = f"{assumed.format} has {'whole ' * assumed.whole}{assumed.unit} from the start"
        if self._most >= _TOO_LARGE_FOR_AN_OFFSET:
            raise self._unsure(f"goes from {self._least:.15g} to {self._most:.15g}, but {usual}")
        if assumed.whole and self._fraction:
            raise self._unsure(f"has fractions such as {self._fraction:.15g}, but {usual}")
        seconds = (self._most - self._least) / _PER_SECOND[assumed.unit]
        if seconds and self._numbers >= _ENOUGH_FOR_A_RATE:
            gap = seconds / (self._numbers - 1)
            if not assumed.gaps[0] <= gap <= assumed.gaps[1]:
                raise self._unsure(f"would give a request every {gap:.3g} s, since {usual}")

    def _unsure(self, why: str) -> ValueError:
        return ValueError(f"{self._column} {why}; give its unit with --time-unit")


def _unit_in(column: str) -> str | None:
    """A short word for a unit must stand alone, or `timestamps` would be in seconds."""
    last = words(column)[-1:] or [""]
    longer = (unit for word, unit in UNIT_WORDS.items() if word[2:] and key(column).endswith(word))
    return UNIT_WORDS.get(last[0]) or next(longer, None)
