"""A column of dates, in any spelling that says one thing.

Only the whole column can tell 01/02 from 02/01, and a general parser takes a tenth of a
millisecond. So a cell is split into its hour and the microseconds since, and each hour is parsed
by itself, when the order of day and month is known.
"""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from dateutil import parser

from stepcheck.files.json_file import require

_CLOCK = re.compile(r"(?<!\d)(\d\d?):([0-5]\d):([0-5]\d)(?:[.,](\d+))?(?!\d)")
_DAY_AND_MONTH = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d\d|\d{4})(?![\d./-])")
_REWRITES = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\s+(@\s+)?", " "),  # Kibana has the @, and browsers have narrow spaces.
        ("\N{MINUS SIGN}", "-"),
        (r"^\[?(\d\d/\w{3}/\d{4}):([^\]]*)\]?$", r"\1 \2"),  # A web server's access log.
        (r"\sm=[+-][\d.]+$", ""),  # Go's monotonic clock.
        # dateutil takes UTC+2 as POSIX does, for two hours behind. Logs mean two hours ahead.
        (r"(?<![a-z])(?:UTC|GMT) ?(?=[+-]\d)", ""),
        (
            r"(:\d\d ?(?:[AP]M)? ?)\(?(?:(?![AP]M)[a-z]{3,4})?([+-]\d[\d:]*)\)?",
            r"\1\2",
        ),  # CET+1, (UTC+1).
        # After an offset, the name of the zone adds nothing.
        (r"(:\d\d ?(?:[AP]M)? ?[+-][\d:]+) ?(?:\(.*\)|\[.*\]|[a-z]{3,5}|[+-]\d+)$", r"\1"),
    )
]
_HOURS_AHEAD = {"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3}
_HOURS_AHEAD |= {"EST": -5, "EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}
"""Not CST, BST or IST, each of which names several zones."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_OTHER_DEFAULTS = datetime(2000, 1, 1), datetime(2004, 3, 2)
_MONTHS, _LONGEST_DATE, _DIGITS_OF_A_FRACTION = 12, 120, 6


class Dates:
    def __init__(self, day_first: bool | None) -> None:
        self._day_first = day_first
        self._places: dict[str, int] = {}
        self._doubtful: dict[tuple[int, int, str], tuple[int, str]] = {}
        """Each day that is written in digits with the year last, with a line and a cell."""
        self._zones: set[str | None] = set()
        self._unknown_zone: str | None = None

    def split(self, line: int, text: str) -> tuple[int, int]:
        """The place of its hour in `hours`, and the microseconds since that began."""
        hour, since = text, 0
        if clock := _CLOCK.search(text):
            hour = f"{text[: clock.end(1)]}:00:00{text[clock.end() :]}"
            fraction = (clock[4] or "").ljust(_DIGITS_OF_A_FRACTION, "0")[:_DIGITS_OF_A_FRACTION]
            since = int(clock[2]) * 60_000_000 + int(clock[3] + fraction)
        if hour not in self._places:
            self._survey(hour, line, text)
            self._places[hour] = len(self._places)
        return self._places[hour], since

    @property
    def doubt(self) -> tuple[int, str] | None:
        """A line and a cell that can be read two ways. Within one day that makes no difference."""
        if self._day_first is None and len(self._doubtful) > 1:
            return next(iter(self._doubtful.values()))
        return None

    def hours(self) -> list[int]:
        """In microseconds since 1970."""
        moments = (self._parse(hour) for hour in self._places)
        zoned = (each if each.tzinfo else each.replace(tzinfo=UTC) for each in moments)
        return [(each - _EPOCH) // timedelta(microseconds=1) for each in zoned]

    def _survey(self, hour: str, line: int, text: str) -> None:
        if match := _day_and_month(hour):
            first, second = int(match[1]), int(match[3])
            self._doubtful.setdefault((first, second, match[4]), (line, text))
            if max(first, second) > _MONTHS:
                day_first = first > _MONTHS
                require(self._day_first in (None, day_first), "the day and the month change places")
                self._day_first = day_first
        try:
            self._zones.add(self._parse(hour).tzname())
        except ValueError as error:
            raise ValueError(f"{text!r:.60} {error}") from error
        if len(self._zones) > 1:
            require(None not in self._zones, "some times have a zone and others have none")
            require(
                not self._unknown_zone,
                f"the times are in several zones, and {self._unknown_zone} does not say how far "
                "it is from UTC; write that as an offset, such as +01:00",
            )

    def _parse(self, text: str) -> datetime:
        with suppress(ValueError):
            return datetime.fromisoformat(text)
        require(len(text) <= _LONGEST_DATE, "is neither a number nor a date")
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text)
        text = text.upper()  # dateutil knows the name of a zone only in capitals.
        day_first = bool(self._day_first and _day_and_month(text))
        try:
            one, other = (
                parser.parse(text, default=default, dayfirst=day_first, tzinfos=self._zone)
                for default in _OTHER_DEFAULTS
            )
        except (ValueError, ArithmeticError) as error:
            raise ValueError("is neither a number nor a date") from error
        require(one == other, "lacks a year, a month or a day")
        return one

    def _zone(self, name: str | None, seconds_ahead: int | None) -> tzinfo | None:
        """A zone that is not known does no harm if all times are in it, as only intervals count."""
        if seconds_ahead is not None:
            return timezone(timedelta(seconds=seconds_ahead))
        if name is None:
            return None
        if name not in _HOURS_AHEAD:
            self._unknown_zone = name
        return timezone(timedelta(hours=_HOURS_AHEAD.get(name, 0)), name)


def _day_and_month(text: str) -> re.Match[str] | None:
    return None if text[:4].isdigit() else _DAY_AND_MONTH.search(text)
