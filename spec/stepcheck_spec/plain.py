"""Records as the plain values of JSON, and back: for files, recordings and the stdio protocol.

Both directions are derived from a record's fields and their annotations, so a new field needs no
code here. This runs in an engine's own interpreter too, which is why it needs nothing but attrs.

Reading is strict. A misspelt key would silently switch a check off, and a lenient reader would take
"false" for true and 2.5 for 2. Each error names the place, such as `requests[1].aborts`.
"""

import math
from collections.abc import Callable, Collection, Mapping
from enum import StrEnum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin

import attrs

from stepcheck_spec.errors import unknown
from stepcheck_spec.fields import Switch, switches
from stepcheck_spec.records import Agreed, Exclusion, Feature, Scalar

T = TypeVar("T")
Reader = Callable[[Any, str], Any]
"""Takes a JSON value, and its place in the whole."""

_OF_VERSION_1 = frozenset(
    {
        Feature.ABORT,
        Feature.CACHE_RESET,
        Feature.CHUNKED_PREFILL,
        Feature.DATA_PARALLEL,
        Feature.DRAFTS,
        Feature.NAMESPACE,
        Feature.OVERLAP,
        Feature.PREFIX_CACHE,
        Feature.PRIORITY,
        Feature.STOP_TOKEN,
    }
)
"""Every reader knows the keys of these features, and some expect them. This never grows."""

_LONGEST_QUOTE = 80
_LARGEST_NUMBER = 1e300
_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


class Malformed(ValueError):
    """A value does not have the shape of the record that it should be."""

    def __init__(self, place: str, problem: str) -> None:
        place = place.lstrip(".")
        super().__init__(f"{place}: {problem}" if place else problem)


def fields_of(record: Any, declared: Collection[str] = ()) -> dict[str, Any]:
    """A record's own fields, as whoever has `declared` these features may be told them.

    A reader from before a feature would refuse its keys. So a later feature's key is left out
    while it has its default, unless the reader has declared the feature.
    """
    kind: type = type(record)
    fields = {name: getattr(record, name) for name in _names(kind)}
    later = later_switches(kind)
    told = {switch.name for switch in later if switch.feature in declared} if declared else ()
    for name, _, off, _ in later:
        if name not in told and fields.get(name, off) == off:
            fields.pop(name, None)
    return fields


def without_defaults(value: Any) -> Any:
    """A record and all within it as plain values, as briefly as a person would write them."""
    if attrs.has(type(value)):
        return {
            field.name: without_defaults(getattr(value, field.name))
            for field in attrs.fields(type(value))
            if getattr(value, field.name) != field.default
        }
    if isinstance(value, tuple):
        return list(map(without_defaults, value)) if holds_records(value) else list(value)
    if isinstance(value, StrEnum):
        return value.value
    return dict(value) if isinstance(value, Mapping) else value


def holds_records(value: object) -> bool:
    return isinstance(value, tuple) and bool(value) and attrs.has(type(value[0]))


def read(kind: type[T], value: Any, place: str = "", *, strict: bool = True) -> T:
    """Raises `Malformed`. A null stands for a missing key.

    Without `strict`, an unknown key is passed over, as the stdio protocol asks of an engine.
    """
    return cast(T, _reader(cast(Any, kind), strict)(value, place))


@cache
def _names(record: type) -> tuple[str, ...]:
    return tuple(attrs.fields_dict(record))


@cache
def later_switches(record: type) -> tuple[Switch, ...]:
    """The fields of the features that came after version 1."""
    return tuple(each for each in switches(record) if each.feature not in _OF_VERSION_1)


@cache
def _reader(kind: Any, strict: bool) -> Reader:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is object:
        return lambda value, place: value
    if kind in (Any, Scalar):
        return _scalar
    if kind == Agreed:
        return lambda value, place: (_integers if type(value) is list else _scalar)(value, place)
    if kind is float:
        return _number
    if attrs.has(kind):
        readers = {field.name: _reader(field.type, strict) for field in attrs.fields(kind)}
        required = [field.name for field in attrs.fields(kind) if field.default is attrs.NOTHING]
        return partial(_record, kind, readers, required, strict)
    if origin is UnionType and parts[1:] == (NoneType,):
        return partial(_optional, _reader(parts[0], strict))
    if kind == int | str:
        return lambda value, place: _exactly(str if type(value) is str else int, value, place)
    if origin is UnionType:
        return partial(_one_of, {part: _reader(part, strict) for part in parts})
    if origin is Mapping:
        return partial(_mapping, _reader(parts[1], strict))
    if kind == tuple[int, int]:
        return _pair
    if kind == tuple[int, ...]:
        return _integers
    if origin in (tuple, frozenset):
        return partial(_list, _reader(parts[0], strict))
    if issubclass(kind, StrEnum):
        return partial(_member, kind)
    return partial(_exactly, kind)


def _record(
    kind: type,
    readers: dict[str, Reader],
    required: list[str],
    strict: bool,
    value: Any,
    place: str,
) -> Any:
    if kind is Exclusion and isinstance(value, str):
        return Exclusion(value)
    fields = {}
    for key, each in _exactly(dict, value, place).items():
        if key in readers and each is not None:
            fields[key] = readers[key](each, f"{place}.{key}")
        elif key not in readers and strict:
            raise Malformed(place, unknown("key", key[:_LONGEST_QUOTE], readers))
    for key in required:
        if key not in fields:
            raise Malformed(f"{place}.{key}", "this key is missing")
    try:
        return kind(**fields)
    except ValueError as error:
        raise Malformed(place, str(error)) from error


def _optional(reader: Reader, value: Any, place: str) -> Any:
    return None if value is None else reader(value, place)


def _one_of(readers: dict[type, Reader], value: Any, place: str) -> Any:
    """Records that are told apart by their keys. With no key at all, it is the last."""
    keys = _exactly(dict, value, place).keys()
    *others, last = readers
    return readers[next((each for each in others if keys & set(_names(each))), last)](value, place)


def _mapping(reader: Reader, value: Any, place: str) -> dict[str, Any]:
    entries = _exactly(dict, value, place).items()
    return {key: reader(each, f"{place}.{key[:_LONGEST_QUOTE]}") for key, each in entries}


def _list(reader: Reader, value: Any, place: str) -> tuple[Any, ...]:
    entries = enumerate(_exactly(list, value, place))
    return tuple([reader(each, f"{place}[{index}]") for index, each in entries])


def _integers(value: Any, place: str) -> tuple[int, ...]:
    """Nearly all of a run's traffic, so it is first tried without a call per item."""
    if type(value) is list and set(map(type, value)) <= {int}:
        return tuple(value)
    return _list(partial(_exactly, int), value, place)


def _pair(value: Any, place: str) -> tuple[int, ...]:
    if len(pair := _integers(value, place)) != 2:
        raise _expected("a pair", value, place)
    return pair


def _member(kind: type[StrEnum], value: Any, place: str) -> StrEnum:
    if _exactly(str, value, place) not in list(kind):
        raise Malformed(place, unknown("value", value[:_LONGEST_QUOTE], kind))
    return kind(value)


def _exactly(kind: type, value: Any, place: str) -> Any:
    if type(value) is kind:
        return value
    if kind is int and type(value) is float and value.is_integer():
        return int(value)
    raise _expected(_NOUNS[kind], value, place)


def _number(value: Any, place: str) -> Any:
    if type(value) not in (int, float) or not abs(value) < _LARGEST_NUMBER:
        raise _expected("a number", value, place)
    return value


def _scalar(value: Any, place: str) -> Any:
    if not isinstance(value, Scalar) or (isinstance(value, float) and math.isnan(value)):
        raise _expected("a JSON scalar", value, place)
    return value


def _expected(noun: str, value: Any, place: str) -> Malformed:
    if isinstance(value, list | dict):
        found = _NOUNS[type(value)]
    elif value is None or isinstance(value, bool):
        found = {None: "null", True: "true", False: "false"}[value]
    else:
        found = repr(value)[:_LONGEST_QUOTE]
    return Malformed(place, f"expected {noun}, not {found}")
