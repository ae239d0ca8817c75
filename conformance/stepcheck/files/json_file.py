"""Reading the JSON files that people edit: strictly, and with errors that name the place."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepcheck.files.errors import InputError

MAX_BYTES = 32 * 2**20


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
    return json.loads(content, object_pairs_hook=without_repeats)


def body(data: Any, what: str, version: int) -> dict[str, Any]:
    """The keys of a file beside its format, which is `version` or an earlier one."""
    require(isinstance(data, dict), f"{what} is a JSON object")
    rest = dict(data)
    found = rest.pop("format", None)
    require(found is not None, f'the key "format" is missing; this stepcheck reads {version}')
    require(
        type(found) in (int, float) and found in range(1, version + 1),
        f"format {found!r:.40} is not known; this stepcheck writes format {version}",
    )
    return rest


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        require(key not in data, f"the key {key!r} appears twice in one object")
        data[key] = value
    return data
