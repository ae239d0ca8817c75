"""Opening and writing the user's files."""

import gzip
import os
from pathlib import Path
from typing import BinaryIO, cast

_OWNER_ONLY = 0o600


def write_atomically(path: Path, content: str | bytes) -> None:
    """An interrupted run leaves the old file or the new one, never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def open_binary(path: Path) -> BinaryIO:
    """For reading. Through gzip, if the name ends with `.gz`."""
    return cast(BinaryIO, gzip.open(path)) if _is_gzip(path) else path.open("rb")


def create_privately(path: Path) -> BinaryIO:
    """A new file that only its owner may read. Through gzip, if the name ends with `.gz`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path = path.resolve()
    path.unlink(missing_ok=True)  # Whoever has the old one open must not see the new.
    path.touch(_OWNER_ONLY, exist_ok=False)
    if _is_gzip(path):
        return cast(BinaryIO, gzip.open(path, "wb", compresslevel=3))
    return path.open("wb")


def _is_gzip(path: Path) -> bool:
    return path.suffix.lower() == ".gz"
