"""From an engine's JSON to records, strictly: a misspelt key would silently switch a check off."""

import json
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import attrs

from stepcheck_adapters.stdio.wire import Breach
from stepcheck_spec.errors import unknown
from stepcheck_spec.records import Exclusion, Scalar

T = TypeVar("T")
Reader = Callable[[Any, str], Any]
"""Takes a JSON value and its place in the message."""

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    str: "a string",
    list: "an array",
    dict: "an object",
}


def read(kind: type[T], value: Any, place: str) -> T:
    return cast(T, _reader(cast(Any, kind))(value, place))


@cache
def _reader(kind: Any) -> Reader:
    origin, parts = get_origin(kind), get_args(kind)
    if kind in (Any, Scalar):
        return _scalar
    if kind is float:
        return _number
    if attrs.has(kind):
        readers = {field.name: _reader(field.type) for field in attrs.fields(kind)}
        required = [field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING]
        return partial(_record, kind, readers, required)
    if origin is UnionType and parts[1:] == (NoneType,):
        return _reader(parts[0])  # A record drops its nulls.
    if origin is Mapping:
        return partial(_mapping, _reader(parts[1]))
    if kind == tuple[int, int]:
        return _pair
    if kind == tuple[int, ...]:
        return _integers
    if origin in (tuple, frozenset):
        return partial(_array, _reader(parts[0]))
    return partial(_exactly, kind)


def _record(
    kind: type, readers: dict[str, Reader], required: list[str], value: Any, place: str
) -> Any:
    if kind is Exclusion and isinstance(value, str):
        return Exclusion(value)
    fields = {}
    for key, each in _exactly(dict, value, place).items():
        if key not in readers:
            raise Breach(f"{place}: {unknown('key', key[:80], readers)}")
        if each is not None:
            fields[key] = readers[key](each, f"{place}.{key}")
    for key in required:
        if key not in fields:
            raise Breach(f"{place}: the key {key!r} is missing")
    try:
        return kind(**fields)
    except ValueError as error:
        raise Breach(f"{place}: {error}") from error


def _mapping(reader: Reader, value: Any, place: str) -> dict[str, Any]:
    entries = _exactly(dict, value, place).items()
    return {key: reader(each, f"{place}.{key:.80}") for key, each in entries}


def _array(reader: Reader, value: Any, place: str) -> tuple[Any, ...]:
    entries = enumerate(_exactly(list, value, place))
    return tuple([reader(each, f"{place}[{index}]") for index, each in entries])


def _integers(value: Any, place: str) -> tuple[int, ...]:
    """Nearly all of the traffic, so it is first tried without a call per item."""
    if type(value) is list and set(map(type, value)) <= {int}:
        return tuple(value)
    return _array(_reader(int), value, place)


def _pair(value: Any, place: str) -> tuple[int, ...]:
    if len(pair := _integers(value, place)) != 2:
        raise _expected("a pair", value, place)
    return pair


def _exactly(kind: type, value: Any, place: str) -> Any:
    if type(value) is kind:
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    raise _expected(_NOUNS[kind], value, place)


def _number(value: Any, place: str) -> Any:
    if type(value) not in (int, float) or not abs(value) < 1e300:
        raise _expected("a number", value, place)
    return value


def _scalar(value: Any, place: str) -> Any:
    if not isinstance(value, Scalar) or (isinstance(value, float) and math.isnan(value)):
        raise _expected("a JSON scalar", value, place)
    return value


def _expected(noun: str, value: Any, place: str) -> Breach:
    found = _NOUNS[type(value)] if isinstance(value, list | dict) else f"{json.dumps(value):.60}"
    return Breach(f"{place}: expected {noun}, not {found}")
