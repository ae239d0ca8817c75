"""The names of columns, however they are spelt and however deeply they are nested.

A nested field is a column with a dotted name, such as `response.usage.prompt_tokens`, which is also
how a spreadsheet shows it. It answers to each tail of that name, but a column that is nested less
deeply comes first.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

_REMEMBERED = 4096


@lru_cache(_REMEMBERED)
def key(name: str) -> str:
    """`ContextTokens` and `CONTEXT TOKENS` are one column. `@timestamp` is not `timestamp`."""
    return re.sub(r"[^\w@]|_", "", name).casefold() or name.strip()


@lru_cache(_REMEMBERED)
def tails(name: str) -> tuple[str, ...]:
    """The keys that a column answers to. The place of each is how deeply it is nested."""
    starts = [0, *(mark.end() for mark in re.finditer(r"[./@]", name))]
    return tuple(key(name[start:]) for start in starts)


def matches(names: Iterable[str], columns: Iterable[str]) -> dict[str, int]:
    """The columns that answer to any of the names, each with its depth."""
    keys = set(map(key, names))
    found: dict[str, int] = {}
    for column in columns:
        for depth, tail in enumerate(tails(column)):
            if tail in keys:
                found.setdefault(column, depth)
    return found


def outermost(found: dict[str, int]) -> list[str]:
    return [column for column, depth in found.items() if depth == min(found.values())]


def words(name: str) -> list[str]:
    """`startTimeUnixNano` and `Start time (unix nano)` have the same four."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
