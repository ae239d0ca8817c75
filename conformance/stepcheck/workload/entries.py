"""One row of a file as a request, or as nothing if the request failed."""

import re
from array import array
from contextlib import suppress
from hashlib import blake2b
from typing import Any, NamedTuple

from stepcheck.files.json_file import require
from stepcheck.workload.formats import Hints, Layout
from stepcheck.workload.names import key
from stepcheck.workload.table import Cells
from stepcheck.workload.times import Stamp, Times
from stepcheck.workload.values import is_blank, number

MAX_LENGTH = 2_000_000
_LONGEST_DELAY_MS = 1e10
_USUAL_BLOCKS = [2**power for power in range(13)]
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_UNTIMED: Stamp = (0, 0)


class Entry(NamedTuple):
    place: int
    """Among the rows. A line of JSON may have many."""
    line: int
    prompt: int
    output: int
    ids: bytes
    """Of its prompt's blocks, as 64-bit integers."""
    session: str | None
    stamp: Stamp
    """Its own time or, for a turn that has none, that of an earlier turn."""
    since_stamp: float
    """The delays since then, in ms."""
    delay: float
    """In ms after the end of the previous turn."""


class Entries:
    """Reads the rows of one file, in order. Raises `ValueError`."""

    def __init__(self, layout: Layout, hints: Hints, separator: str | None) -> None:
        self.times = None
        if layout.time:
            self.times = Times(
                layout.time,
                separator,
                hints.time_unit,
                layout.assumed,
                hints.day_first,
                layout.time_is_guess,
            )
        self.used: set[str] = set()
        """Those of the columns for prefixes, delays and dates that have given a value."""
        self._layout, self._separator = layout, separator
        self._latest: dict[str, tuple[Stamp, float]] = {}
        """For each session, the `stamp` and `since_stamp` of its latest row."""

    def read(self, place: int, line: int, cells: Cells) -> Entry | None:
        layout = self._layout
        if self._separator and key(layout.output) not in cells:
            raise ValueError(f"{layout.output} is missing")  # The line is cut short.
        output = self._length(layout.output, cells)
        session = None
        if (name := _cell(layout.session, cells)) is not None:
            session = _spelt(name)
        if not output:
            if session is not None and _cell(layout.time, cells) is not None:
                self._when(line, session, cells)  # The next turn may count from it.
            return None
        prompt = sum([self._length(column, cells) for column in layout.prompt])
        if not prompt:
            column = layout.prompt[0]
            problem = "missing" if _cell(column, cells) is None else "0, though it has an output"
            raise ValueError(f"{column} is {problem}")
        ids = self._ids(cells, prompt)
        return Entry(place, line, prompt, output, ids, session, *self._when(line, session, cells))

    def _length(self, column: str, cells: Cells) -> int:
        if (cell := _cell(column, cells)) is None:
            return 0
        value = number(cell, self._separator, whole=True)
        if value is None or not value.is_integer() or not 0 <= value <= MAX_LENGTH:
            expected = f"a whole number from 1 to {MAX_LENGTH:,}"
            raise ValueError(f"{column} is {cell!r:.40}, and must be {expected}")
        return int(value)

    def _when(self, line: int, session: str | None, cells: Cells) -> tuple[Stamp, float, float]:
        stamp, since, delay = _UNTIMED, 0.0, 0.0
        if self.times and (cell := _cell(self._layout.time, cells)) is not None:
            stamp = self.times.read(line, self._with_date(cell, cells))
        elif session is not None and session in self._latest:
            stamp, since = self._latest[session]
            delay = self._delay(cells)
        elif self.times:
            raise ValueError(
                f"{self._layout.time} is missing; to play without the file's times, use --rate or "
                "--all-at-once"
            )
        if session is not None:
            self._latest[session] = stamp, since + delay
        return stamp, since + delay, delay

    def _with_date(self, time: Any, cells: Cells) -> Any:
        column = self._layout.date
        if column and isinstance(time, str) and _TIME_OF_DAY.match(time):
            self.used.add(column)
            return f"{_cell(column, cells) or ''} {time}"
        return time

    def _delay(self, cells: Cells) -> float:
        column = self._layout.delay
        if not column or (cell := _cell(column, cells)) is None:
            return 0
        value = number(cell, self._separator, whole=False)
        if value is None or not 0 <= value <= _LONGEST_DELAY_MS:
            raise ValueError(f"{column} is {cell!r:.40}, and must be a number of milliseconds")
        self.used.add(column)
        return value

    def _ids(self, cells: Cells, length: int) -> bytes:
        column, block = self._layout.prefix, self._layout.prefix_block
        if not column or (ids := _cell(column, cells)) is None:
            return b""
        if type(ids) in (str, int):
            ids = re.findall(r"[^\s,;|\[\]{}'\"]+", str(ids))
        listed = isinstance(ids, list) and {*map(type, ids)} <= {int, float, str}
        require(listed, f"{column} must be a list of ids")
        if not ids:
            return b""
        if not _fit(len(ids), length, block):
            fitting = [size for size in _USUAL_BLOCKS if _fit(len(ids), length, size)]
            raise ValueError(
                f"{column} has {len(ids)} ids for {length} tokens, so an id does not stand for "
                f"{block}; use --prefix-block {fitting[0] if fitting else 'N'}, or "
                "--prefix-column '' to play without them"
            )
        self.used.add(column)
        with suppress(TypeError, OverflowError):
            return array("q", ids).tobytes()
        return array("q", map(_as_integer, ids)).tobytes()


def _cell(column: str | None, cells: Cells) -> Any:
    if column is None:
        return None
    cell = cells.get(key(column))
    return None if is_blank(cell) else cell


def _fit(ids: int, length: int, block: int) -> bool:
    """A last block that is not full may have an id or not."""
    return ids in (length // block, -(-length // block))


def _spelt(id: object) -> str:
    """A data frame turns the id 7 into 7.0."""
    return str(id).removesuffix(".0")


def _as_integer(id: object) -> int:
    """The same number whether the file has 7 or "7", and a digest of any other id."""
    text = _spelt(id)
    if re.fullmatch(r"-?[0-9]{1,19}", text) and abs(int(text)) < 2**63:
        return int(text)
    return int.from_bytes(blake2b(ascii(text).encode(), digest_size=8).digest(), signed=True)
