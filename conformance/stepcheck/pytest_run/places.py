"""Where a project keeps its rules, its scenarios and its baseline, wherever pytest was started.

Each of these makes the gate stricter, so a run that failed to find one would pass by mistake. They
are therefore looked for around the suite's test file and around the adapter too, and not only
around the working directory.
"""

import os
from collections.abc import Sequence
from pathlib import Path

from attrs import frozen

from stepcheck.engines.identity import Identity
from stepcheck.failures import baseline
from stepcheck.files import pyproject

_HOME = "conformance"
_KEPT_THERE = "baseline", "scenarios"


@frozen
class Places:
    identity: Identity
    root: Path
    """pytest's root directory."""
    suites: Sequence[Path]
    """The folders of the user's test files that hold the suite."""

    def projects(self) -> list[Path]:
        """The folders from which to look for a pyproject.toml."""
        file = self.identity.file
        return [self.identity.start, *self.suites, *([file.parent] if file else ())]

    def home_and_baseline(self) -> tuple[Path, Path]:
        """The project's `conformance` folder, and that of the engine's baseline, old or new."""
        usual = self._usual_home()
        around = (each / _HOME for start in self.projects() for each in (start, *start.parents))
        for home in dict.fromkeys((usual, *around)):
            for name in self.identity.folder_names(home.parent) if home.is_dir() else ():
                if baseline.is_there(folder := home / "baseline" / name):
                    return _short(home), _short(folder)
        name = self.identity.folder_names(usual.parent)[0]
        return _short(usual), _short(usual / "baseline" / name)

    def _usual_home(self) -> Path:
        """A package within a larger repository has its own, though pytest's root is above it."""
        for folder in self.suites:
            if folder.name == _HOME and any((folder / each).is_dir() for each in _KEPT_THERE):
                return folder
        for file in filter(None, map(pyproject.find, [*self.suites, *self.projects()])):
            if file.is_relative_to(self.root) and file.with_name(_HOME).is_dir():
                return file.with_name(_HOME)
        return self.root / _HOME


def _short(path: Path) -> Path:
    return Path(os.path.relpath(path))
