"""Which engine a name stands for, however it is spelled.

`mine`, `adapters/mine.py:Mine` and `adapters.mine:Mine` may be one class. Its baseline and its
saved failures must be found under each of them, or a change of spelling would switch the gate off.
Nothing is imported to find that out, since the class may belong to another interpreter.
"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

from attrs import frozen

from stepcheck.engines.registry import Address, address_of, named_engines
from stepcheck.engines.secrets import masked

_LONGEST_FILE_NAME = 100
_PARTS_OF_A_FOREIGN_PATH = 3


@frozen
class Identity:
    name: str
    """As the user typed it, secrets included."""
    start: Path
    python: str | None = None

    @property
    def file(self) -> Path | None:
        """Where the adapter's class is looked up, if that can be told."""
        return _file_of(address_of(self.name, self.start))

    def folder_names(self, project: Path) -> list[str]:
        """What a folder for it may be called. A new one gets the first."""
        return [folder_name(self.name), *map(file_name, self._spellings(project))]

    def key(self, project: Path) -> str:
        """One name for all its spellings, on any machine, but not in another interpreter."""
        location, file = address_of(self.name, self.start).location, self.file
        label = "command" if location.startswith("exec:") else location.rpartition(":")[2]
        place = masked(location, all_variables=False)
        if file and file.is_relative_to(project := project.resolve()):
            place = str(file.relative_to(project))
        elif file:
            place = str(Path(*file.parts[-_PARTS_OF_A_FOREIGN_PATH:]))
        python = os.path.relpath(self.python, project) if self.python else ""
        return f"{file_name(label)}-{_digest(f'{place} {python}')}"

    def _spellings(self, project: Path) -> Iterator[str]:
        own = address_of(self.name, self.start)
        yield self.name
        for start in dict.fromkeys((self.start, project.resolve())):
            for name, address in named_engines(start).items():
                if _canonical(address) == _canonical(own):
                    yield from (name, address.location)
        if file := self.file:
            attribute = own.location.rpartition(":")[2]
            paths = file, *(os.path.relpath(file, each) for each in (self.start, project))
            yield from (f"{path}:{attribute}" for path in paths)
            parts = (file.parent if file.stem == "__init__" else file.with_suffix("")).parts
            yield from (f"{'.'.join(parts[at:])}:{attribute}" for at in range(1, len(parts)))


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[-_LONGEST_FILE_NAME:]


def folder_name(engine: str) -> str:
    """It has no secret, and stays the same when a key is replaced."""
    if (shown := masked(engine)) == engine:
        return file_name(engine)
    return file_name(f"{shown}-{_digest(masked(engine, all_variables=False))}")


def _digest(text: str) -> str:
    return f"{crc32(text.encode()):08x}"


def _canonical(address: Address) -> object:
    file = _file_of(address)
    return (file, address.location.rpartition(":")[2]) if file else address.location


def _file_of(address: Address) -> Path | None:
    source = address.location.rpartition(":")[0]
    if not source or address.location.startswith("exec:"):
        return None
    if source.endswith(".py"):
        return (address.folder / source).resolve()
    stem = source.replace(".", "/")
    files = (
        Path(folder, name)
        for folder in (str(address.folder), *sys.path)
        for name in (f"{stem}.py", f"{stem}/__init__.py")
    )
    return next((file.resolve() for file in files if file.is_file()), None)
