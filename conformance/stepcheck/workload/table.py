"""A CSV or JSON Lines file as rows of named cells, however it was saved."""

import csv
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from stepcheck.files import json_file
from stepcheck.files.errors import InputError
from stepcheck.files.io import open_binary
from stepcheck.files.json_file import blaming, require

MAX_BYTES = 256 * 2**20
MAX_LINES = 5_000_000
MAX_LINE_BYTES = 4 * 2**20
_HEADER_WITHIN = 20
_SEPARATORS = ",;\t|"


class Table(NamedTuple):
    columns: list[str]
    """As `key` spells them."""
    header_line: int
    separator: str
    rows: Iterator[tuple[int, dict[str, Any]]]
    """Each with the number of its line."""


def key(name: str) -> str:
    """`ContextTokens`, `context tokens` and `CONTEXT_TOKENS` are one column."""
    return re.sub(r"[\W_]", "", name).casefold() or name.strip()


def read(path: Path, wanted: Collection[str]) -> Table:
    """The header is the first line with the most of the `wanted` columns."""
    with blaming(path):
        lines = _lines(path)
    top = list(islice(((at, line) for at, line in enumerate(lines) if _says(line)), _HEADER_WITHIN))
    if not top:
        raise InputError(f"{path}: the file is empty")
    for at, line in top:
        if re.match(r"\s*\[\s*({|$)", line):
            raise InputError(f"{path}, line {at + 1}: expected one JSON object a line, no array")
        if line.lstrip().startswith("{"):
            first, columns = next(_objects(path, lines, at, wanted))
            return Table(list(columns), first, ",", _objects(path, lines, at, wanted))
        if "}" in line:  # No title, but perhaps a damaged request.
            break
    return _delimited(path, lines, top, wanted)


def _delimited(
    path: Path, lines: list[str], top: list[tuple[int, str]], wanted: Collection[str]
) -> Table:
    with blaming(path):
        headers = [(at, mark, _names(line, mark)) for at, line in top for mark in _SEPARATORS]
    at, mark, names = max(headers, key=lambda each: _likeness(each[2], wanted))
    with blaming(f"{path}, line {at + 1}"):
        _require_distinct(names, wanted)
    for above, its_mark, cells in headers:
        numbers = [cell for name, cell in zip(names, cells, strict=False) if name in wanted]
        if above < at and its_mark == mark and sum(map(str.isdigit, numbers)) > 1:
            raise InputError(f"{path}, line {above + 1}: a request comes before the header")
    return Table(names, at + 1, mark, _rows(path, lines, at + 1, mark, names))


def _likeness(names: list[str], wanted: Collection[str]) -> tuple[int, int]:
    return len({*names} & {*wanted}), sum(not name.isdigit() for name in names)


def _lines(path: Path) -> list[str]:
    too_large = f"a workload is at most {MAX_BYTES >> 20} MiB and {MAX_LINES:,} lines"
    require(path.stat().st_size <= MAX_BYTES, too_large)
    with open_binary(path) as file:
        content = file.read(MAX_BYTES + 1)
    require(len(content) <= MAX_BYTES, too_large)
    require(max(content.count(b"\n"), content.count(b"\r")) <= MAX_LINES, too_large)
    require(b"\0" not in content, "this is not UTF-8 text; save it as CSV in UTF-8")
    lines = content.splitlines(keepends=True)
    require(max(map(len, lines), default=0) <= MAX_LINE_BYTES, "a line is over 4 MiB")
    return [line.decode("utf-8-sig", "replace") for line in lines]


def _says(line: str) -> bool:
    return bool(line.strip(f'{_SEPARATORS}" \r\n\xa0'))


def _names(line: str, separator: str) -> list[str]:
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"not a table: {error}") from error
    return list(map(key, cells))


def _require_distinct(names: list[str], wanted: Collection[str]) -> None:
    for name in wanted:
        require(names.count(name) < 2, f"two columns are named {name!r}")


def _rows(
    path: Path, lines: list[str], start: int, separator: str, names: list[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    rest = islice(lines, start, None)
    reader = csv.reader(rest, delimiter=separator, skipinitialspace=True, strict=True)
    named = max(at + 1 for at, name in enumerate(names) if name)
    line = start + 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells[named:]) and len(cells) > len(names):
                raise csv.Error(f"{len(cells)} cells, under a header of {len(names)}")
            if any(cells):
                yield line, dict(zip(names, cells, strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}") from error


def _objects(
    path: Path, lines: list[str], start: int, wanted: Collection[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(islice(lines, start, None), start + 1):
        if line.strip():
            with blaming(f"{path}, line {number}"):
                row = json_file.parse(line.encode())
                require(isinstance(row, dict), "expected a JSON object")
                names = list(map(key, row))
                _require_distinct(names, wanted)
            yield number, dict(zip(names, row.values(), strict=True))
