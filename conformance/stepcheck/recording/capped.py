"""A recording that a server writes while it serves: bounded in size, and not waited for.

A thread of its own opens, compresses and writes the file, so a slow or full disk cannot hold up the
caller. Lines are never skipped, since a gap would look like a broken rule. So when the cap is
reached, or the disk fails or falls behind, the recording stops for good and reads as cut off.
"""

import threading
from collections import deque
from pathlib import Path

from stepcheck.files.io import create_privately

MAX_BACKLOG_BYTES = 64 * 2**20
_SECONDS_BETWEEN_WRITES = 0.5
"""A server that is killed loses about so much."""
_SECONDS_TO_WAIT = 5
"""For the disk, and only when the server starts or ends."""


class Stop(Exception):
    """The recording cannot go on, for a reason that is no fault of the recorder's."""


class CappedFile:
    def __init__(self, path: Path, cap: int) -> None:
        """`cap` counts bytes before compression."""
        self.path = path
        self._cap = cap
        self._taken = self._written = 0
        self._backlog: deque[bytes] = deque()
        self._failure: Exception | None = None
        self._is_open, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name="stepcheck-recorder", daemon=True)
        self._thread.start()
        self._is_open.wait(_SECONDS_TO_WAIT)  # So that a bad path shows at start-up.

    def write(self, line: bytes) -> None:
        if self._failure:
            raise Stop(f"the file cannot be written: {self._failure}")
        if self._taken + len(line) > self._cap:
            raise Stop(f"the cap of {self._cap:,} bytes is reached")
        if self._taken - self._written > MAX_BACKLOG_BYTES:
            raise Stop("the disk has fallen behind")
        self._taken += len(line)
        self._backlog.append(line)

    def close(self, *, wait: bool) -> None:
        """What it has taken is still written."""
        self._closing.set()
        if wait:
            self._thread.join(_SECONDS_TO_WAIT)

    def _run(self) -> None:
        try:
            with create_privately(self.path) as file:
                self._is_open.set()
                is_last = False
                while not is_last:
                    is_last = self._closing.wait(_SECONDS_BETWEEN_WRITES)
                    if lines := [self._backlog.popleft() for _ in range(len(self._backlog))]:
                        self._written += file.write(b"".join(lines))
                        file.flush()
        except Exception as error:
            self._failure = error
            self._is_open.set()
