"""A file as rows of named cells, and how to get those from CSV, however it was saved."""

import csv
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming, require
from stepcheck.workload.lines import MAX_LINE_LENGTH, Line
from stepcheck.workload.names import key
from stepcheck_spec.converters import FrozenDict

SEPARATORS = ",;\t|"
_DIGIT = re.compile(r"\d")
_TOTALS = re.compile(r"(grand )?totals?:?", re.IGNORECASE)

Cells = dict[str, Any]
"""By the `key` of each column."""
Wanted = Callable[[str], bool]
"""Whether a column of this name may matter."""


class Table(NamedTuple):
    columns: list[str]
    """As the file spells them."""
    header_line: int
    rows: Iterator[tuple[int, Cells]]
    """Each with the number of its line."""
    separator: str | None = None
    """None for JSON, where any row may lack a column, and have one that is not listed."""
    summary: Mapping[str, Any] = FrozenDict()
    """What a benchmark's result says about the whole run."""


def says_something(line: str) -> bool:
    return bool(line.strip(f'{SEPARATORS}" \n\xa0'))


def delimited(path: Path, top: Sequence[Line], rest: Iterator[Line], wanted: Wanted) -> Table:
    """The header is the first line of `top` that has the most of the wanted columns."""
    csv.field_size_limit(MAX_LINE_LENGTH)  # A log may have a whole prompt in a cell.
    with blaming(path):
        headers = [
            (number, mark, _split(line, mark))
            for number, line in top
            if says_something(line)
            for mark in SEPARATORS
        ]
    at, mark, names = max(headers, key=lambda each: _likeness(each[2], wanted))
    with blaming(f"{path}, line {at}"):
        require_distinct([name for name in names if wanted(name)])
    for above, its_mark, cells in headers:
        numbers = [key(cell) for name, cell in zip(names, cells, strict=False) if wanted(name)]
        if above < at and its_mark == mark and sum(map(str.isdigit, numbers)) > 1:
            raise InputError(f"{path}, line {above}: a request comes before the header")
    below = (line for number, line in chain(top, rest) if number > at)
    return Table([name for name in names if name], at, _rows(path, below, at, mark, names), mark)


def require_distinct(names: Sequence[str]) -> None:
    seen = set()
    for name in names:
        require(key(name) not in seen, f"two columns are named {name!r:.40}")
        seen.add(key(name))


def _likeness(names: list[str], wanted: Wanted) -> tuple[int, int]:
    known = {key(name) for name in names if wanted(name)}
    return len(known), sum(not key(name).isdigit() for name in names)


def _split(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"not a table: {error}") from error
    return [cell.strip() for cell in cells]


def _may_be_a_request(cells: list[str]) -> bool:
    """Not an empty row, a note, a row of units, the header again, or a spreadsheet's totals."""
    return bool(_DIGIT.search("".join(cells))) and not _TOTALS.fullmatch(next(filter(None, cells)))


def _rows(
    path: Path, lines: Iterator[str], header_line: int, separator: str, names: list[str]
) -> Iterator[tuple[int, Cells]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    keys = list(map(key, names))
    named = max((at + 1 for at, name in enumerate(names) if name), default=0)
    line = header_line + 1
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if len(cells) > len(names) and any(cells[named:]):
                raise csv.Error(f"{len(cells)} cells, under a header of {len(names)}")
            if _may_be_a_request(cells):
                yield line, dict(zip(keys, cells, strict=False))
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from error
