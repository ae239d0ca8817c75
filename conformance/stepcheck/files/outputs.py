"""Which files a command may replace: only those that stepcheck wrote for the same purpose.

A slip of the keyboard can name an adapter, or a model's weights, as an output. So before any work
is done, each file that is in the way is recognised by what it holds, or else refused.
"""

import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from stepcheck.files.errors import InputError
from stepcheck.files.io import open_binary

_BYTES_TO_LOOK_AT = 2**20


class Kind(NamedTuple):
    """A kind of file that stepcheck writes."""

    name: str
    pattern: bytes
    """How such a file begins."""


def _page(heading: bytes) -> bytes:
    return rb"(?s)<!doctype html>.*?<title>stepcheck: .*?" + heading


RECORDING = Kind("a recording", rb'\{"format":\d+,"config":\{(?![^\n]*"requests":)')
EXPLANATION = Kind("a page of `stepcheck explain`", _page(rb", step by step</h1>"))
SIMULATION = Kind("a page of `stepcheck simulate`", _page(rb"<h2>Limits</h2>"))
REPORT_PAGE = Kind(
    "a report", _page(rb"<h2>Verdicts</h2>") + rb"|<!doctype html><p>This page could not be drawn"
)
REPORT = Kind("a report", rb'\{\s*"format": \d+,\s*"spec": \d+,\s*"engine": ')
SUMMARY = Kind("a report", rb"## stepcheck: [^\n]* (passes|fails \([^\n]*\))(, with [^\n]*)?\n")
FAILURE = Kind("the scenario of a failure", rb'\{"format": \d+,\n "config": ')
LIFTED_NOTE = "Lifted to realistic sizes by stepcheck replay."
LIFTED = Kind("a lifted scenario", rb'(?s)\{"format": \d+,.*"note": "' + LIFTED_NOTE.encode())


def is_ours(path: Path, kind: Kind) -> bool:
    """An empty file counts too, since nothing is lost with it. A pipe or a device is never read."""
    try:
        if not path.is_file():
            return False
        with open_binary(path) as file:
            # A recording may be cut off, and is known by its first line.
            beginning = (file.readline if kind is RECORDING else file.read)(_BYTES_TO_LOOK_AT)
    except (OSError, EOFError, zlib.error):
        return False
    return not beginning or re.match(kind.pattern, beginning) is not None


def check_outputs(outputs: Iterable[tuple[Path | None, Kind]], source: Path | None = None) -> None:
    """Refuse, before a long run, what could not be written after it or would destroy a file."""
    taken: set[str] = set()
    for path, kind in outputs:
        if path is None:
            continue
        if source and path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"writing {path} would overwrite the input")
        if os.path.realpath(path) in taken:
            raise InputError(f"{path} is named for two outputs")
        taken.add(os.path.realpath(path))
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write a file at {path}")
        if os.path.lexists(path) and not is_ours(path, kind):
            raise InputError(in_the_way(path, kind))


def in_the_way(path: Path, kind: Kind) -> str:
    return (
        f"{path} is not {kind.name} that stepcheck wrote, so it stays: move it, or write elsewhere"
    )
