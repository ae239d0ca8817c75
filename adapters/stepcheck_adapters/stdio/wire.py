"""What both sides need: the protocol's version, and messages as lines."""

import json
from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import attrs

from stepcheck_spec.plain import fields_of

PROTOCOL = 1
MAX_LINE_BYTES = 64 * 2**20

Message = dict[str, Any]


class Breach(Exception):
    """The other side did not keep to the protocol."""


def encode(message: Mapping[str, Any], declared: frozenset[str] = frozenset()) -> bytes:
    """One line, for a reader that has `declared` these features."""
    return _encoder(declared).encode(message).encode() + b"\n"


def decode(line: bytes) -> Message:
    try:
        message = json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        if line.startswith(b"{"):
            raise Breach(f"the line {excerpt(line)} is not valid JSON: {error}") from error
        message = None
    if not isinstance(message, dict) or ("call" in message) == ("reply" in message):
        raise Breach(
            f'the line {excerpt(line)} is not a JSON object with either "call" or "reply". '
            "Prints and logs belong on stderr"
        )
    return message


def excerpt(line: bytes) -> str:
    return repr(line[:200].decode(errors="replace").rstrip()) + "..." * (len(line) > 200)


@cache
def _encoder(declared: frozenset[str]) -> json.JSONEncoder:
    return json.JSONEncoder(default=partial(_plain, declared), separators=(",", ":"))


def _plain(declared: frozenset[str], value: Any) -> Any:
    """What has no JSON form goes as its repr, for the suite to refuse by name."""
    if attrs.has(type(value)):
        return fields_of(value, declared)
    if isinstance(value, frozenset):
        return sorted(value)
    return value.tolist() if hasattr(value, "tolist") else repr(value)
