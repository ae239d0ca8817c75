"""An engine's process and its three pipes. One poll loop serves them all, so none can block."""

import atexit
import math
import os
import re
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from stepcheck_adapters.stdio import reaper
from stepcheck_adapters.stdio.wire import MAX_LINE_BYTES, Breach

_CHUNK = 2**16
_TICK = 0.1
"""Seconds. A flood on stderr is passed on as one chunk per tick, the newest."""
_TAIL_LINES, _TAIL_BYTES = 20, 4096
_OUR_FRAMES = re.compile(
    rb'  File ".*/stepcheck(_adapters/stdio/\w+|/engines/serve)\.py", line \d+ in .*\n'
)


class Ended(Exception):
    """The process is gone."""

    def __init__(self, status: int) -> None:
        by_signal = status < 0 and f"signal {-status}, {signal.strsignal(-status)}"
        super().__init__(by_signal or f"exit status {status}")
        self.status = status


class Ends(NamedTuple):
    """The file descriptors that a reaper is given."""

    stdin: int
    stdout: int
    stderr: int
    lifeline: int


Starter = Callable[[Ends], subprocess.Popen[bytes] | None]
"""Has an engine started under a reaper, which it returns if that is a child of this process."""


def run_command(
    command: Sequence[str], folder: Path, ends: Ends, inherited: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-I", "-S", reaper.__file__, str(ends.lifeline), *command],
        stdin=ends.stdin,
        stdout=ends.stdout,
        stderr=ends.stderr,
        cwd=folder,
        pass_fds=[ends.lifeline, *inherited],
        start_new_session=True,  # Whatever kills our group must spare the reaper.
    )


class Process:
    """It belongs to the process that started it. In a forked child it counts as closed."""

    def __init__(self, start: Starter, hide: Callable[[str], str] = str) -> None:
        """`hide` takes the command's secrets out of whatever it says."""
        self.hide = hide
        stdin, self._stdin = os.pipe()
        self._stdout, stdout = os.pipe()
        self._stderr, stderr = os.pipe()
        self._lifeline, far_end = socket.socketpair()
        ends = Ends(stdin, stdout, stderr, far_end.detach())
        self._reaper = start(ends)
        for end in ends:
            os.close(end)
        os.set_blocking(self._stdin, False)
        self._readable = {self._stdout, self._stderr, self._lifeline.fileno()}
        self._status: int | None = None
        self._unsent, self._unread = bytearray(), bytearray()
        self._lines = 0
        self._tail = self._unechoed = b""
        _OPEN.add(self)

    @property
    def closed(self) -> bool:
        return self not in _OPEN

    def exchange(self, line: bytes, timeout: float = math.inf, echo: bool = False) -> bytes:
        """Write a line and read one. With `echo`, the engine's stderr goes on to ours."""
        self._unsent += line
        self._write()
        started = echoed = time.monotonic()
        try:
            while not (answer := self._take_line()):
                now = time.monotonic()
                if now - started > timeout:
                    raise TimeoutError
                if echo and now - echoed > _TICK:
                    self._echo()
                    echoed = now
                if not self._lines and not self._pump(_TICK) and self._status is not None:
                    raise Ended(self._status)
            return answer
        finally:
            if echo:
                self._echo()
            self._unechoed = b""

    def ask_for_stack(self, echo: bool = False) -> None:
        """Let an engine that is about to be killed say where it hangs."""
        deadline = time.monotonic() + 3 * _TICK
        with suppress(Breach, OSError):
            self._lifeline.send(b"?")
            while self._status is None and time.monotonic() < deadline:
                self._pump(_TICK)
                if echo and self._unechoed.endswith(b"\n"):
                    self._echo()

    def last_words(self) -> str:
        """What to append to a message about this process."""
        with suppress(Breach):
            self._pump(0)
        lines = self._text(self._tail).splitlines()[-_TAIL_LINES:]
        words = "".join(f"\n  | {line}" for line in lines)
        words = f"Its stderr ends:{words}" if words else "Its stderr is empty."
        if self._unread and not self._lines:
            start = self._unread[:80].decode(errors="replace")
            return f"Its stdout has a line with no newline yet: {start!r}. {words}"
        return words

    def close(self) -> None:
        """Returns once the engine and all its descendants are gone."""
        if self.closed:
            return
        with suppress(OSError):
            self._lifeline.shutdown(socket.SHUT_WR)
            self._lifeline.recv(_CHUNK)
        self._let_go()
        if self._reaper:
            self._reaper.wait()

    def _let_go(self) -> None:
        _OPEN.remove(self)
        self._lifeline.close()
        for pipe in (self._stdin, self._stdout, self._stderr):
            os.close(pipe)

    def _take_line(self) -> bytes:
        """The next line, or nothing if it is blank or not complete."""
        if not self._lines:
            return b""
        end = self._unread.index(b"\n") + 1
        line = bytes(self._unread[:end])
        del self._unread[:end]
        self._lines -= 1
        return line.strip()

    def _pump(self, seconds: float) -> bool:
        """Serve each pipe that is ready within that time, and say whether any was."""
        poller = select.poll()
        for pipe in self._readable:
            poller.register(pipe, select.POLLIN)
        if self._unsent:
            poller.register(self._stdin, select.POLLOUT)
        ready = poller.poll(1000 * seconds if self._status is None else 0)
        for pipe, _ in ready:
            if pipe == self._stdin:
                self._write()
            elif pipe == self._lifeline.fileno():
                self._hear_of_end()
            else:
                self._read(pipe)
        return bool(ready)

    def _write(self) -> None:
        try:
            del self._unsent[: os.write(self._stdin, self._unsent)]
        except BlockingIOError:
            pass
        except BrokenPipeError:
            self._unsent.clear()

    def _hear_of_end(self) -> None:
        self._readable.remove(self._lifeline.fileno())
        self._status = -signal.SIGKILL  # If the reaper has nothing to say, it was killed itself.
        with suppress(OSError, ValueError):
            self._status = int(self._lifeline.recv(_CHUNK))

    def _read(self, pipe: int) -> None:
        chunk = os.read(pipe, _CHUNK)
        if not chunk:
            self._readable.remove(pipe)
        elif pipe == self._stderr:
            self._tail = (self._tail + chunk)[-_TAIL_BYTES:]
            self._unechoed = (self._unechoed + chunk)[-_CHUNK:]
        else:
            self._unread += chunk
            self._lines += chunk.count(b"\n")
            if len(self._unread) > MAX_LINE_BYTES:
                raise Breach(f"it wrote a line of more than {MAX_LINE_BYTES >> 20} MiB")

    def _echo(self) -> None:
        if self._unechoed:
            print(self._text(self._unechoed), end="", file=sys.stderr, flush=True)
            self._unechoed = b""

    def _text(self, stderr: bytes) -> str:
        return self.hide(_OUR_FRAMES.sub(b"", stderr).decode(errors="replace"))


_OPEN: set[Process] = set()


@atexit.register
def _close_all() -> None:
    for process in list(_OPEN):
        process.close()


def _disown_all() -> None:
    """A forked child must neither talk on its parent's pipes nor hold a lifeline open."""
    for process in list(_OPEN):
        process._let_go()
        if process._reaper:
            process._reaper.returncode = 0  # It is not this process's to wait for.


os.register_at_fork(after_in_child=_disown_all)
