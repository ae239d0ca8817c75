"""Reading a workload: when each request arrives, how long it is, and what it shares.

A file is read rightly, or refused with the cause and the flag that settles it. Its lines become a
table, a format says which column has what, and each row becomes an entry. This module keeps the
earliest entries, and puts them together.
"""

import math
import re
from array import array
from bisect import bisect
from itertools import chain
from pathlib import Path
from random import Random

import numpy as np

from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming, require
from stepcheck.workload import formats, json_table, lines, table
from stepcheck.workload.conversations import link
from stepcheck.workload.entries import Entries, Entry
from stepcheck.workload.formats import Hints
from stepcheck.workload.reading import Reading
from stepcheck.workload.table import Table
from stepcheck.workload.traffic import Workload
from stepcheck.workload.values import number

LOOKAHEAD = 50_000
"""If so many further rows of a large file all come later, its start is taken to be its earliest."""
_HEADER_WITHIN = 20
_SECONDS_IN_A_YEAR = 365 * 86_400
_MOST_YEARS = 10


def load(path: Path, hints: Hints, first: int | None = None) -> Workload:
    """All of its requests, or the earliest so many."""
    is_large = lines.is_too_large(path)
    if is_large and not first:
        raise InputError(f"{path}: {lines.TOO_LARGE}")
    reader = _Reader(path, hints, _table(path, hints))
    with blaming(path):
        reader.read(first, may_stop=is_large or not path.is_file())
        return reader.workload(first)


def _table(path: Path, hints: Hints) -> Table:
    rest, wanted = lines.read(path), formats.wanted(hints)
    top: list[lines.Line] = []
    telling, may_be_json = 0, True
    for line in rest:
        if may_be_json and re.match(r"\s*(\{|\[\s*(\{|\]|$))", line[1]):
            return json_table.read(path, chain([line], rest), wanted, hints.run)
        may_be_json &= "}" not in line[1]  # No title, but perhaps a damaged request.
        telling += table.says_something(line[1])
        if telling:
            top.append(line)
        if telling == _HEADER_WITHIN:
            break
    if not top:
        raise InputError(f"{path}: the file is empty")
    return table.delimited(path, top, rest, wanted)


class _Reader:
    def __init__(self, path: Path, hints: Hints, cells: Table) -> None:
        self._path, self._hints, self._table = path, hints, cells
        with blaming(f"{path}, line {cells.header_line}"):
            self._layout = formats.choose(hints, cells)
        self._entries = Entries(self._layout, hints, cells.separator)
        self._kept: list[Entry] = []
        self._failed = array("q")
        """The places of the rows that are left out."""
        self._is_part = False
        self._stopped_at: int | None = None

    def read(self, first: int | None, may_stop: bool) -> None:
        """With `first`, later entries are dropped as it goes, so memory stays small."""
        times, kept = self._entries.times, self._kept
        room = 2 * first + LOOKAHEAD if first else math.inf
        for place, (line, cells) in enumerate(self._table.rows):
            try:
                entry = self._entries.read(place, line, cells)
            except ValueError as error:
                raise InputError(f"{self._path}, line {line}: {error}") from error
            if not entry:
                self._failed.append(place)
                continue
            kept.append(entry)
            if len(kept) > lines.MAX_LINES:
                self._require_clear_dates()
                raise ValueError(f"at most {lines.MAX_LINES:,} requests can be played")
            if len(kept) >= room and not (times and times.dates.doubt):
                earliest, read = self._order()[:first], len(kept)
                kept[:], self._is_part = [kept[index] for index in earliest], True
                if may_stop and earliest.max() < read - LOOKAHEAD:
                    self._stopped_at = line
                    return
                may_stop = False  # The rows are not in order, so the earliest may be anywhere.

    def workload(self, first: int | None) -> Workload:
        hints, layout = self._hints, self._layout
        if not self._kept:
            require(not self._failed, f"no row has tokens in {layout.output}; use --output-column")
            raise ValueError("there is no request under the header")
        self._require_clear_dates()
        order = self._order()[:first]
        self._is_part |= len(order) < len(self._kept)
        entries = [self._kept[index] for index in order]
        turns = link(self._path, entries, hints.history, layout.prefix_block)
        rate = None if layout.time else self._rate(int(turns.conversations.max()) + 1)
        if rate:
            delays = np.array([entry.since_stamp for entry in entries]) * 1e3
            times = _at_random(turns.conversations, rate) + delays
        else:
            times = self._microseconds()[order]
        arrivals = np.round(times - times.min()) / 1e6
        self._require_credible(arrivals, entries)
        counts = np.array([len(entry.ids) // array("q").itemsize for entry in entries])
        return Workload(
            self._path,
            self._reading(entries, rate, turns.history),
            lines=np.array([entry.line for entry in entries]),
            arrivals=arrivals,
            prompts=turns.prompts,
            outputs=np.array([entry.output for entry in entries]),
            first_segments=counts.cumsum() - counts,
            segment_counts=counts,
            segments=_numbered(np.frombuffer(b"".join(entry.ids for entry in entries), np.int64)),
            segment_length=layout.prefix_block,
            previous=turns.previous,
            delays=np.array([entry.delay for entry in entries]) / 1e3,
            conversations=turns.conversations,
        )

    def _microseconds(self) -> np.ndarray:
        if not (times := self._entries.times):
            return np.zeros(len(self._kept))
        delays = np.array([entry.since_stamp for entry in self._kept]) * 1e3
        return np.asarray(times.microseconds([entry.stamp for entry in self._kept]) + delays)

    def _order(self) -> np.ndarray:
        return np.argsort(self._microseconds(), kind="stable")

    def _rate(self, conversations: int) -> float:
        """For a file without times. A benchmark's result says at what rate it was run."""
        summary = self._table.summary
        if self._hints.rate or conversations == 1:
            return self._hints.rate or math.inf
        advice = "use --time-column, --rate N for so many requests a second, or --all-at-once"
        if limit := summary.get("maxconcurrency"):
            raise ValueError(
                f"this benchmark kept at most {limit!r:.20} requests open, and did not save their "
                f"times; use --all-at-once or --rate N, with --concurrency {limit!r:.20}"
            )
        stated = summary.get("requestrate")
        rate = math.inf if stated in ("inf", math.inf) else number(stated, None, whole=False)
        if rate is None or rate <= 0:
            columns = formats.listed(self._table.columns)
            raise ValueError(f"no column is known to have the arrival times ({columns}); {advice}")
        return rate

    def _require_clear_dates(self) -> None:
        if self._entries.times and (doubt := self._entries.times.dates.doubt):
            raise InputError(
                f"{self._path}, line {doubt[0]}: {doubt[1]!r:.40} may have the day or the month "
                "first; use --day-first or --month-first"
            )

    def _require_credible(self, arrivals: np.ndarray, entries: list[Entry]) -> None:
        """A log may write the start of 1970, or of the year 1, for a time that it lacks."""
        years = arrivals.max() / _SECONDS_IN_A_YEAR
        require(
            years <= _MOST_YEARS,
            f"line {entries[0].line} is {years:,.0f} years before line {entries[-1].line}; mend "
            "its time, or give the right --time-unit",
        )

    def _reading(self, entries: list[Entry], rate: float | None, history: bool) -> Reading:
        layout, times, used = self._layout, self._entries.times, self._entries.used
        unit, in_words = times.unit() if times else (None, "")
        has_sessions = any(entry.session is not None for entry in entries)
        has_ids = any(entry.ids for entry in entries)
        left_out = len(self._failed)
        if self._is_part:
            left_out = self._failed_among([entry.place for entry in entries])
        is_aiperf = layout.format is formats.MOONCAKE and has_sessions
        return Reading(
            format="AIPerf" if is_aiperf else layout.format.name,
            columns={
                "prompt": "+".join(layout.prompt),
                "output": layout.output,
                "time": f"{layout.date} {layout.time}" if layout.date in used else layout.time,
                "prefix": layout.prefix if has_ids else None,
                "session": layout.session if has_sessions else None,
                "delay": layout.delay if layout.delay in used else None,
            },
            time_unit=unit,
            time_in_words=in_words,
            rate=rate,
            prefix_block=layout.prefix_block if has_ids else None,
            history=history,
            left_out=left_out,
            stopped_at=self._stopped_at,
        )

    def _failed_among(self, places: list[int]) -> int:
        """Those between these rows, and those before them unless a later request is too."""
        before = bisect(self._failed, min(places))
        through = bisect(self._failed, max(places))
        return through if before == min(places) else through - before


def _at_random(conversations: np.ndarray, rate: float) -> np.ndarray:
    """When each one's conversation starts, in microseconds: a Poisson process of just this rate."""
    random, gaps = Random(0), int(conversations.max())
    starts = np.cumsum([0, *(-math.log(1 - random.random()) for _ in range(gaps))])
    return np.asarray(starts[conversations] / (starts[-1] or 1) * gaps / rate * 1e6)


def _numbered(ids: np.ndarray) -> np.ndarray:
    """From 0 in the order of first use, so that it makes no difference what a file calls them."""
    _, first_uses, kinds = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first_uses))[kinds]
