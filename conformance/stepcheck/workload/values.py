"""Numbers and times as people write them. What could be read two ways is refused."""

import math
import re
import warnings
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any
from unicodedata import normalize

from dateutil import parser

from stepcheck.files.json_file import require

_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,' \u2019])\d{3}(?:(?P=mark)\d{3})*")
_GROUPED_DECIMAL = re.compile(rf"({_GROUPED.pattern})(?!(?P=mark))[.,](\d+)")
_DECIMAL = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d\d|\d{4})(?![\d./-])")
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OTHER_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 2)


def number(cell: Any, separator: str, whole: bool) -> float | None:
    """None if it is no number. The file's separator says what a comma can be."""
    if isinstance(cell, bool) or not isinstance(cell, int | float | str):
        return None
    if type(cell) is str and cell.isdecimal() and len(cell) < 20:
        return float(cell)
    text = normalize("NFKC", str(cell)).strip()
    if both := _GROUPED_DECIMAL.fullmatch(text):
        text = f"{both[1].replace(both['mark'], '')}.{both[3]}"
    elif isinstance(cell, str) and (grouped := _GROUPED.fullmatch(text)):
        mark = grouped["mark"]
        if mark not in ".," or text.count(mark) > 1 or (whole and mark == separator):
            return float(text.replace(mark, ""))
        decimal = not whole and (mark == "." or separator == ";")
        require(decimal, f"{text!r} may be thousands or a fraction; write it without {mark!r}")
    if not _DECIMAL.fullmatch(text):
        return None
    value = float(text.replace(",", "."))
    return value if math.isfinite(value) else None


class Dates:
    """One column of dates. Only the whole column can tell 01/02 from 02/01."""

    def __init__(self) -> None:
        self._surveyed = False
        self._zoned: bool | None = None
        self._day_first: bool | None = None
        self._doubtful: set[tuple[int, int, str]] = set()

    def survey(self, text: str) -> None:
        """Look at every cell before reading any."""
        if not self._surveyed:
            self._parse(text)  # Or a stray word on top would be blamed on the numbers below it.
        self._surveyed = True
        if text[:4].isdigit() or not (match := _DAY_AND_MONTH.search(text)):
            return
        first, second = int(match[1]), int(match[3])
        self._doubtful.add((first, second, match[4]))
        if max(first, second) > 12:
            require(self._day_first in (None, first > 12), "the day and the month change places")
            self._day_first = first > 12

    def microseconds(self, text: str) -> int:
        # Within one day the order makes no difference, since only intervals count.
        require(
            self._day_first is not None or len(self._doubtful) < 2,
            f"{text!r:.40} may have the day or the month first; write dates as 2024-01-31",
        )
        moment = self._parse(text)
        zoned = moment.tzinfo is not None
        require(self._zoned in (None, zoned), "some times have a zone and others have none")
        self._zoned = zoned
        return ((moment if zoned else moment.replace(tzinfo=UTC)) - _EPOCH) // timedelta(
            microseconds=1
        )

    def _parse(self, text: str) -> datetime:
        with suppress(ValueError):
            return datetime.fromisoformat(text)
        day_first = bool(self._day_first and _DAY_AND_MONTH.search(text))
        try:
            with warnings.catch_warnings(action="error"):  # Of a zone that it does not know.
                one, other = (
                    parser.parse(text[:80], default=default, dayfirst=day_first)
                    for default in _OTHER_DEFAULTS
                )
        except (ValueError, ArithmeticError, RuntimeWarning) as error:
            raise ValueError(f"{text!r:.40} is neither a number nor a date") from error
        require(one == other, f"{text!r:.40} lacks a year, a month or a day")
        return one
