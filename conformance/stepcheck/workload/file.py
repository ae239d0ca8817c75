"""Reading a workload: when each request arrives, how long it is, and what it shares."""

import re
from array import array
from hashlib import blake2b
from pathlib import Path
from typing import Any

import numpy as np
from attrs import astuple, evolve, frozen

from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming, require
from stepcheck.workload import table
from stepcheck.workload.table import Table, key
from stepcheck.workload.traffic import Workload
from stepcheck.workload.values import Dates, number

MAX_LENGTH = 2_000_000
MICROSECONDS_IN = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}


@frozen
class Columns:
    """Where a file has what. None leaves it to the format."""

    prompt: str | None = None
    output: str | None = None
    time: str | None = None
    prefix: str | None = None
    time_unit: str | None = None

    @property
    def keys(self) -> list[str]:
        return [key(name) for name in astuple(self)[:4] if name]


FORMATS = {
    "Azure": Columns("ContextTokens", "GeneratedTokens", "TIMESTAMP"),
    "Mooncake": Columns("input_length", "output_length", "timestamp", "hash_ids", "ms"),
    "Vidur": Columns("num_prefill_tokens", "num_decode_tokens", "arrived_at", None, "s"),
}


def load(path: Path, named: Columns, prefix_block: int) -> Workload:
    wanted = {name for columns in (named, *FORMATS.values()) for name in columns.keys}
    cells = table.read(path, wanted)
    with blaming(f"{path}, line {cells.header_line}"):
        columns = _choose(named, cells.columns)
    reader = _Reader(columns, cells, prefix_block)
    for line, row in cells.rows:
        try:
            reader.add(line, row)
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from error
    if not reader.lines:
        raise InputError(f"{path}: there is no request under the header")
    return reader.workload(path)


def _choose(named: Columns, present: list[str]) -> Columns:
    """The format whose lengths the file has, amended by the columns that the user named."""
    name = max(FORMATS, key=lambda each: len({*FORMATS[each].keys[:2]} & {*present}))
    base = FORMATS[name] if {*FORMATS[name].keys[:2]} & {*present} else Columns()
    if base.prefix and key(base.prefix) not in present:
        base = evolve(base, prefix=None)
    if named.time and key(named.time) != key(base.time or ""):
        base = evolve(base, time_unit=None)
    if name == "Vidur" and key(base.time or "") not in present:
        base = evolve(base, time=None)
    chosen = Columns(
        *(own or usual for own, usual in zip(astuple(named), astuple(base), strict=True))
    )
    has = f"it has {', '.join(filter(None, present)):.200}"
    for role in ("prompt", "output", "time", "prefix"):
        column, flag = getattr(chosen, role), f"--{role}-column"
        if column:
            require(key(column) in present, f"there is no column {column!r} ({has}); use {flag}")
        else:
            require(role in ("time", "prefix"), f"no known format ({has}); use {flag}")
    for column in () if chosen.time else present:
        timely = any(word in column for word in ("arriv", "timestamp"))
        require(not timely, f"if {column!r:.40} has the arrival times, use --time-column")
    return chosen


class _Reader:
    def __init__(self, columns: Columns, cells: Table, prefix_block: int) -> None:
        self.lines = array("q")
        self._columns, self._separator, self._prefix_block = columns, cells.separator, prefix_block
        self._keys = {name: key(name) for name in astuple(columns)[:4] if name}
        self._prompts, self._outputs = array("q"), array("q")
        self._numbers, self._dates, self._calendar = array("d"), list[str](), Dates()
        self._ids, self._id_counts = array("q"), array("q")

    def add(self, line: int, row: dict[str, Any]) -> None:
        columns = self._columns
        assert columns.prompt and columns.output
        self.lines.append(line)
        self._prompts.append(self._length(columns.prompt, row))
        self._outputs.append(self._length(columns.output, row))
        if columns.time:
            self._add_time(columns.time, self._cell(columns.time, row))
        ids = self._prefix(columns.prefix, row) if columns.prefix else []
        self._ids.extend(ids)
        self._id_counts.append(len(ids))

    def workload(self, path: Path) -> Workload:
        times = self._microseconds(path)
        order = np.argsort(times, kind="stable")
        counts = np.array(self._id_counts)
        return Workload(
            path,
            lines=np.array(self.lines)[order],
            arrivals=np.round(times[order] - times.min()) / 1e6,
            prompts=np.array(self._prompts)[order],
            outputs=np.array(self._outputs)[order],
            first_segments=(counts.cumsum() - counts)[order],
            segment_counts=counts[order],
            segments=np.unique(np.array(self._ids, dtype=np.int64), return_inverse=True)[1],
            segment_length=self._prefix_block,
        )

    def _cell(self, column: str, row: dict[str, Any]) -> Any:
        cell = row.get(self._keys[column])
        require(cell not in (None, ""), f"{column} is missing")
        return cell

    def _length(self, column: str, row: dict[str, Any]) -> int:
        cell = self._cell(column, row)
        value = number(cell, self._separator, whole=True)
        if value is None or not value.is_integer() or not 1 <= value <= MAX_LENGTH:
            expected = f"a whole number from 1 to {MAX_LENGTH:,}"
            raise ValueError(f"{column} is {cell!r:.40}, and must be {expected}")
        return int(value)

    def _add_time(self, column: str, cell: Any) -> None:
        if (value := number(cell, self._separator, whole=False)) is not None:
            require(abs(value) < 1e20, f"{column} is {cell!r:.40}, which is no time")
            self._numbers.append(value)
        else:
            require(isinstance(cell, str), f"{column} is {cell!r:.40}, which is no time")
            self._calendar.survey(cell)
            self._dates.append(cell.strip())
        if self._numbers and self._dates:
            raise ValueError(f"{column} is {cell!r:.40}, unlike the times above it")
        require(
            not self._numbers or bool(self._columns.time_unit),
            f"{column} is the number {cell!r:.40}; give its unit with --time-unit",
        )

    def _microseconds(self, path: Path) -> np.ndarray:
        if self._numbers:
            numbers = np.array(self._numbers)
            unit = MICROSECONDS_IN[self._columns.time_unit or "s"]
            return np.asarray((numbers - numbers.min()) * unit)
        times = np.zeros(len(self.lines), dtype=np.int64)
        try:
            for index, text in enumerate(self._dates):
                times[index] = self._calendar.microseconds(text)
        except ValueError as error:
            raise InputError(f"{path}, line {self.lines[index]}: {error}") from error
        return times

    def _prefix(self, column: str, row: dict[str, Any]) -> list[int]:
        ids = self._cell(column, row)
        if isinstance(ids, str):
            ids = re.findall(r"[^\s,;|\[\]'\"]+", ids)
        listed = isinstance(ids, list) and all(type(each) in (int, float, str) for each in ids)
        require(listed, f"{column} must be a list of ids")
        length, size = self._prompts[-1], self._prefix_block
        require(
            len(ids) in (0, length // size, -(-length // size)),
            f"{column} has {len(ids)} ids for {length} tokens; "
            f"if an id does not stand for {size} tokens, use --prefix-block",
        )
        names = (ascii(str(each).removesuffix(".0")) for each in ids)
        hashes = (blake2b(name.encode(), digest_size=7) for name in names)
        return [int.from_bytes(each.digest()) for each in hashes]
