"""Reading the JSON files that people edit: strictly, and with errors that name the place."""

import json
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import attrs
import cattrs
from cattrs.errors import BaseValidationError, ForbiddenExtraKeysError

from stepcheck.files.errors import InputError
from stepcheck_spec.errors import unknown

T = TypeVar("T")

MAX_BYTES = 32 * 2**20
_NOUNS = {
    int: "a whole number",
    bool: "true or false",
    str: "a string",
    list: "a list",
    dict: "an object",
}


@contextmanager
def blaming(place: object) -> Iterator[None]:
    """Turn what goes wrong while reading into an `InputError` that starts with `place`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{place}: {error.strerror or error}") from error
    except (EOFError, zlib.error) as error:
        raise InputError(f"{place}: the gzip data is damaged or cut off") from error
    except RecursionError as error:
        raise InputError(f"{place}: the JSON is nested too deeply") from error
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"{place}: not valid JSON: {error}") from error
    except ValueError as error:
        raise InputError(f"{place}: {error}") from error


def read(path: Path) -> bytes:
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    require(len(content) <= MAX_BYTES, f"such a file is at most {MAX_BYTES >> 20} MiB")
    return content


def parse(content: bytes) -> Any:
    return json.loads(content, object_pairs_hook=_without_repeats)


def body(data: Any, what: str, version: int) -> dict[str, Any]:
    """The keys of a file beside its format, which must be `version`."""
    require(isinstance(data, dict), f"{what} is a JSON object")
    rest = dict(data)
    found = rest.pop("format", None)
    require(found is not None, f'the key "format" is missing; this stepcheck reads {version}')
    require(
        type(found) in (int, float) and found == version,
        f"format {found!r:.40} is not known; this stepcheck reads format {version}",
    )
    return rest


def structure(data: dict[str, Any], kind: type[T]) -> T:
    """Raises ValueError with the cause."""
    try:
        return CONVERTER.structure(data, kind)
    except BaseValidationError as error:
        problems = cattrs.transform_error(error, path="", format_exception=_describe)
        text, _, place = min(problems, key=lambda each: "unknown" not in each).rpartition(" @ ")
        raise ValueError(f"{place.lstrip('.')}: {text}" if place else text) from error


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in data, f"the key {key!r} appears twice in one object")
        data[key] = value
    return data


def _describe(error: BaseException, expected: type | None) -> str:
    if isinstance(error, ForbiddenExtraKeysError):
        return unknown("key", min(error.extra_fields), attrs.fields_dict(error.cl))
    if isinstance(error, KeyError):
        return "this key is missing"
    return str(error) if isinstance(error, ValueError) else "this has the wrong shape"


def _exactly(value: Any, kind: type) -> Any:
    """By default cattrs coerces, and would read "false" as true and 2.5 as 2."""
    if kind is int and isinstance(value, float) and value.is_integer():
        return int(value)
    require(type(value) is kind, f"expected {_NOUNS[kind]}, not {json.dumps(value):.40}")
    return value


CONVERTER = cattrs.Converter(forbid_extra_keys=True, omit_if_default=True)
for _kind in (int, bool, str):
    CONVERTER.register_structure_hook(_kind, _exactly)
CONVERTER.register_structure_hook_func(
    lambda kind: kind == tuple[str, ...],
    lambda value, _: tuple(_exactly(each, str) for each in _exactly(value, list)),
)
CONVERTER.register_structure_hook_func(
    lambda kind: kind == Mapping[str, Any], lambda value, _: _exactly(value, dict)
)
CONVERTER.register_unstructure_hook_func(lambda kind: kind == Mapping[str, Any], dict)
