"""Opening and writing the user's files."""

import gzip
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO, Literal, cast

from stepcheck.files.errors import InputError


def write_atomically(path: Path, content: str | bytes) -> None:
    """An interrupted run leaves the old file or the new one, never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_binary(path: Path, mode: Literal["rb", "wb"]) -> BinaryIO:
    """Through gzip, if the name ends with `.gz`."""
    if path.suffix.lower() == ".gz":
        return cast(BinaryIO, gzip.open(path, mode, compresslevel=3))
    return path.open(mode)


def check_outputs(outputs: Iterable[Path | None], source: Path) -> None:
    """Refuse, before a long run, what could not be written after it or would destroy its input."""
    for path in filter(None, outputs):
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"writing {path} would overwrite the input")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if path.is_dir() or not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise InputError(f"cannot write a file at {path}")
