"""The table `[tool.stepcheck]` of a user's pyproject.toml."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stepcheck.files.errors import InputError
from stepcheck.files.io import write_atomically
from stepcheck_spec.errors import unknown

NAME = "pyproject.toml"
_HEADER = "[tool.stepcheck.engines]"


class Table(NamedTuple):
    file: Path
    engines: Mapping[str, str]
    rules: Sequence[str]


def find(start: Path) -> Path | None:
    files = (folder / NAME for folder in (start, *start.parents))
    return next(filter(Path.is_file, files), None)


def nearest(start: Path) -> Table:
    file = find(start)
    return _table(file, _parse(file, _read(file))) if file else Table(start / NAME, {}, ())


def with_engine(file: Path, name: str, location: str) -> bytes:
    """The file with one more engine. Text is only inserted, and only if it means just that."""
    content = _read(file) if file.exists() else b""
    wanted = _parse(file, content)
    engines = {**_table(file, wanted).engines, name: location}
    wanted.setdefault("tool", {}).setdefault("stepcheck", {})["engines"] = engines
    entry = f'{name} = "{location}"'
    for candidate in _insertions(content, entry):
        try:
            if _parse(file, candidate) == wanted:
                return candidate
        except InputError:
            continue
    raise InputError(
        f"{file}: cannot add an engine without rewriting an inline table or a dotted key; "
        f"put the engines under a header {_HEADER}"
    )


def replace(file: Path, content: bytes) -> None:
    """A link stays a link, and the file keeps its permissions."""
    real = Path(os.path.realpath(file))
    mode = real.stat().st_mode if real.exists() else None
    if mode is not None and not os.access(real, os.W_OK):
        raise InputError(f"{file} is read-only")
    write_atomically(real, content)
    if mode is not None:
        real.chmod(mode)


def _insertions(content: bytes, entry: str) -> Iterator[bytes]:
    """As a new table at the end, then under each line that may be the table's header."""
    newline = b"\r\n" if b"\r\n" in content else b"\n"
    whole = content + newline if content and not content.endswith(b"\n") else content
    line = entry.encode() + newline
    yield whole + (newline if whole else b"") + _HEADER.encode() + newline + line
    for header in re.finditer(rb"(?m)^.*\[.*engines.*\n", whole):
        yield whole[: header.end()] + line + whole[header.end() :]


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error


def _parse(file: Path, content: bytes) -> dict[str, Any]:
    try:
        # As bytes, a float is no string, and a nan equals itself.
        return tomllib.loads(content.decode("utf-8-sig"), parse_float=str.encode)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: not valid TOML in UTF-8: {error}") from error


def _table(file: Path, document: dict[str, Any]) -> Table:
    tools = document.get("tool", {})
    table = tools.get("stepcheck", {}) if isinstance(tools, dict) else None
    if not isinstance(table, dict):
        raise InputError(f"{file}: [tool.stepcheck] must be a table")
    for key in sorted(table.keys() - {"engines", "rules"}):
        raise InputError(f"{file}: [tool.stepcheck]: {unknown('key', key, ('engines', 'rules'))}")
    engines, rules = table.get("engines", {}), table.get("rules", [])
    if not isinstance(engines, dict) or not all(isinstance(each, str) for each in engines.values()):
        raise InputError(f'{file}: {_HEADER} takes lines like name = "module:Class"')
    if not isinstance(rules, list) or not all(isinstance(each, str) for each in rules):
        raise InputError(f'{file}: [tool.stepcheck] takes a list like rules = ["rules.py:Class"]')
    return Table(file, engines, rules)
