"""Shares jobs among the xdist workers of one machine: each is done once, and all see the result.

xdist hands out tests, but the searches must all finish before the first verdict. So every worker
walks through the same list of jobs, takes the lock of each that is free, and then reads the others'
results.
"""

import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, cast

from filelock import FileLock, Timeout

from stepcheck.files.io import write_atomically

T = TypeVar("T")


class SharedJobs:
    """A private folder, with a lock and a result per job. A dead worker's job falls to the next."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)

    def once(self, name: str, job: Callable[[], T], wait: bool = True) -> T:
        result = self.folder / f"{name}.pickle"
        with FileLock(self.folder / f"{name}.lock", blocking=wait):
            if not result.exists():
                write_atomically(result, pickle.dumps(job()))
        return cast(T, pickle.loads(result.read_bytes()))

    def post(self, name: str, status: T) -> dict[str, T]:
        """Put up one worker's status, and read everyone's."""
        write_atomically(self.folder / f"{name}.status", pickle.dumps(status))
        posts = self.folder.glob("*.status")
        return {path.stem: pickle.loads(path.read_bytes()) for path in posts}

    def share(self, jobs: Mapping[str, Callable[[], T]]) -> list[T]:
        """Do the jobs that nobody else is doing, then wait for the rest."""
        for name, job in jobs.items():
            with suppress(Timeout):
                self.once(name, job, wait=False)
        return [self.once(name, job) for name, job in jobs.items()]
