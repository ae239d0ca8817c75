"""JSON as rows of named cells.

Logs come as an object a line, as an array of objects, or as such an array inside an envelope, and
any of them may be indented. A benchmark's result is the other way round: one object, with a list
for each column. All are decoded one object at a time, so that the start of a large file is cheap.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from stepcheck.files.errors import InputError
from stepcheck.files.json_file import blaming, require, without_repeats
from stepcheck.workload.lines import MAX_BYTES, Line
from stepcheck.workload.names import key
from stepcheck.workload.table import Cells, Table, Wanted, require_distinct

_ROWS_THAT_NAME_THE_COLUMNS = 1000
_ENVELOPES = {"data", "items", "logs", "requests", "results", "rows"}
_ENVELOPES |= {"resourcespans", "scopespans", "spans"}  # OpenTelemetry's.
_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]]*")
_DECODER = json.JSONDecoder(object_pairs_hook=without_repeats)

Fields = dict[str, Any]
"""An object's values, by their dotted names."""


def read(path: Path, lines: Iterator[Line], wanted: Wanted, run: int | None) -> Table:
    """`run` picks one of the results that a benchmark has appended to the same file."""
    objects = _opened(path, _objects(path, lines), wanted)
    if not (first := next(objects, None)):
        raise InputError(f"{path}: there is no request in it")
    objects = chain([first], objects)
    if _is_result(first[1]):
        return _result(path, objects, wanted, run)
    columns: dict[str, str] = {}
    top = []
    for line, fields in islice(objects, _ROWS_THAT_NAME_THE_COLUMNS):
        for name in fields:
            columns.setdefault(key(name), name)
        top.append((line, _cells(path, line, fields, wanted)))
    rest = ((line, _cells(path, line, fields, wanted)) for line, fields in objects)
    return Table(list(columns.values()), first[0], chain(top, rest))


def _objects(path: Path, lines: Iterator[Line]) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object that stands by itself or in an array, with the line on which it begins."""
    open_arrays = 0
    for line, text in lines:
        at = 0
        while True:
            gap = _BETWEEN_OBJECTS.match(text, at)
            assert gap
            open_arrays += gap[0].count("[") - gap[0].count("]")
            line, at = line + gap[0].count("\n"), gap.end()
            if at == len(text):
                break
            with blaming(f"{path}, line {line}"):
                require(text[at] == "{", "expected a JSON object")
                value, text, start, at = _decode(text, at, lines)
            yield line, value
            line += text.count("\n", start, at)
    if open_arrays > 0:
        raise InputError(f"{path}: not valid JSON: the array is cut off")


def _decode(text: str, start: int, lines: Iterator[Line]) -> tuple[Any, str, int, int]:
    """The object at `start`, the text with what had to be added for it, and its place in that."""
    while True:
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            ran_out = not text[error.pos :].strip()
            # Doubling the text keeps the attempts at a long indented object few.
            more = _take(lines, len(text) - start) if ran_out else ""
            if not more:
                below = text.count("\n", start, error.pos)
                place = f"{below} lines further down" if below else f"at column {error.colno}"
                problem = error.msg.removesuffix(" at")
                raise ValueError(f"not valid JSON: {problem} {place}") from error
            text, start = text[start:] + more, 0
            require(len(text) <= 2 * MAX_BYTES, f"an object is over {MAX_BYTES >> 20} MiB")
        else:
            return value, text, start, end


def _take(lines: Iterator[Line], length: int) -> str:
    taken = []
    for _, line in lines:
        taken.append(line)
        length -= len(line)
        if length <= 0:
            break
    return "".join(taken)


def _opened(
    path: Path, objects: Iterator[tuple[int, dict[str, Any]]], wanted: Wanted
) -> Iterator[tuple[int, Fields]]:
    """An envelope has a list of objects, and at most one column of its own, such as a date."""
    for line, value in objects:
        with blaming(f"{path}, line {line}"):
            fields = dict(_flattened(value))
        lists = [each for name, each in value.items() if key(name) in _ENVELOPES]
        lists = [each for each in lists if each and _holds_objects(each)]
        if len(lists) == 1 and sum(map(wanted, fields)) <= 1:
            yield from _opened(path, ((line, each) for each in lists[0]), wanted)
        else:
            yield line, fields


def _flattened(value: dict[str, Any], outer: str = "") -> Iterator[tuple[str, Any]]:
    for name, each in value.items():
        if name == "attributes" and _holds_objects(each):
            each = _attributes(each)
        if isinstance(each, dict):
            yield from _flattened(each, f"{outer}{name}.")
        else:
            yield outer + name, each


def _attributes(pairs: list[dict[str, Any]]) -> dict[str, Any]:
    """OpenTelemetry writes an attribute as `{"key": "n", "value": {"intValue": "7"}}`."""
    attributes = {}
    for pair in pairs:
        value = pair.get("value")
        if isinstance(value, dict):
            value = next(iter(value.values()), None)
        attributes[str(pair.get("key"))] = value
    return attributes


def _holds_objects(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) for each in value)


def _cells(path: Path, line: int, fields: Fields, wanted: Wanted) -> Cells:
    names = list(filter(wanted, fields))
    cells = {key(name): fields[name] for name in names}
    if len(cells) < len(names):
        with blaming(f"{path}, line {line}"):
            require_distinct(names)
    return cells


def _is_result(fields: Fields) -> bool:
    summary = {key(name): value for name, value in fields.items()}
    return isinstance(summary.get("inputlens"), list) or {"completed", "requestrate"} <= {*summary}


def _result(
    path: Path, results: Iterator[tuple[int, Fields]], wanted: Wanted, run: int | None
) -> Table:
    chosen, runs = None, 0
    for runs, result in enumerate(results, 1):
        if runs == (run or 1):
            chosen = result
    if not chosen or (runs > 1 and not run):
        raise InputError(f"{path}: it has the results of {runs} runs; pick one with --run")
    line, fields = chosen
    lists = {name: each for name, each in fields.items() if wanted(name) and isinstance(each, list)}
    with blaming(f"{path}, line {line}"):
        require(
            bool(lists),
            "this benchmark's result has totals only; run it with --save-detailed (vLLM) or "
            "--output-details (SGLang)",
        )
        sizes = ", ".join(f"{name} has {len(each)}" for name, each in lists.items())
        require(len({*map(len, lists.values())}) == 1, f"the lists differ in length: {sizes}")
    keys = list(map(key, lists))
    rows = (
        (line, dict(zip(keys, each, strict=True))) for each in zip(*lists.values(), strict=True)
    )
    return Table(list(lists), line, rows, summary={key(name): fields[name] for name in fields})
