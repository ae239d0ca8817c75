"""A workload file as numbered lines of text, read only as far as they are asked for."""

from collections.abc import Iterator
from io import TextIOWrapper
from itertools import count
from pathlib import Path

from stepcheck.files.io import open_binary
from stepcheck.files.json_file import blaming, require

MAX_BYTES = 256 * 2**20
MAX_LINES = 5_000_000
MAX_LINE_LENGTH = 4 * 2**20
"""A line of JSON may be longer, since it may hold all the requests."""
TOO_LARGE = (
    f"a workload is at most {MAX_BYTES >> 20} MiB and {MAX_LINES:,} lines; "
    "--first N plays the start of a larger one"
)
_BYTES_AT_ONCE = 2**20

Line = tuple[int, str]


def is_too_large(path: Path) -> bool:
    """Whether it is past the limits, once unpacked. A pipe can be read only once, so it is not."""
    if not path.is_file():
        return False
    if path.stat().st_size > MAX_BYTES:
        return True
    size = feeds = returns = 0
    with blaming(path), open_binary(path) as file:
        while chunk := file.read(_BYTES_AT_ONCE):
            size += len(chunk)
            feeds += chunk.count(b"\n")
            returns += chunk.count(b"\r")
            if size > MAX_BYTES or max(feeds, returns) > MAX_LINES:
                return True
    return False


def read(path: Path) -> Iterator[Line]:
    with blaming(path), TextIOWrapper(open_binary(path), "utf-8-sig", "replace") as file:
        for number in count(1):
            if not (line := file.readline(MAX_LINE_LENGTH + 1)):
                return
            require("\0" not in line, "this is not UTF-8 text; save it as CSV in UTF-8")
            if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                is_json = line.lstrip().startswith(("{", "["))
                require(is_json, f"a line is over {MAX_LINE_LENGTH >> 20} MiB")
                line += file.readline(MAX_BYTES)
                require(len(line) <= MAX_BYTES, f"a line is over {MAX_BYTES >> 20} MiB")
            yield number, line.removeprefix("\ufeff")  # Files that were joined have one each.
