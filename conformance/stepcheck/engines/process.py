"""The forked process in which an engine runs, so that it may hang or die and the suite goes on.

Forking makes a restart cost no import. The parent sends an order down a pipe and waits for the
result. Meanwhile it watches a heartbeat in shared memory, which says which call the engine is in
and since when. That is how it names the call that hung, without a message for every call.
"""

import faulthandler
import gc
import logging
import mmap
import os
import select
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Crashed
from stepcheck_spec.features.catalogue import ACTIONS

Tell = Callable[[Any], object]
Work = Callable[[Any, Tell], object]
"""Takes an order, and a way to tell the parent how it is going."""

_CALLS = (
    *("__init__", "submit", "abort", "step", "close", "fit", "largest_request"),
    *(each.method for each in ACTIONS),
)
_RUNNER = "stepcheck/run/runner.py"
_KILL_THE_GROUP_ONCE_STDIN_CLOSES = ("/bin/sh", "-c", "read line; kill -s KILL 0")
_POLL_MILLISECONDS = 20
_LEAST_WAIT, _TIMES_THE_SLOWEST = 0.25, 10
"""The short timeout: so many times the slowest call so far, but at least so many seconds."""
_LOG_BYTES, _LOG_LINES = 2**16, 20
"""How much of an engine's output is kept as its last words."""
_LOOKS_AT_A_DUMP = 25


class _Done(NamedTuple):
    result: object


class Heartbeat:
    """Which call the worker is in, and since when, in memory that both processes see."""

    _SINCE, _CALL, _STEP, _SLOWEST = range(4)

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * (self._SLOWEST + len(_CALLS)))).cast("d")

    def calling(self, call: str | None) -> None:
        """A call into the engine begins, or with None, has returned."""
        cells, now = self._cells, time.monotonic()
        if call is None:
            slowest = self._SLOWEST + int(cells[self._CALL])
            cells[slowest] = max(cells[slowest], now - cells[self._SINCE])
            cells[self._SINCE] = 0.0
            cells[self._STEP] += _CALLS[int(cells[self._CALL])] == "step"
        else:
            cells[self._CALL], cells[self._SINCE] = float(_CALLS.index(call)), now

    def clear(self) -> None:
        self._cells[self._SINCE] = self._cells[self._STEP] = 0.0

    @property
    def call(self) -> str:
        return _CALLS[int(self._cells[self._CALL])]

    @property
    def step(self) -> int:
        return int(self._cells[self._STEP])

    @property
    def waited(self) -> float:
        since = self._cells[self._SINCE]
        return time.monotonic() - since if since else 0.0

    @property
    def slowest(self) -> float:
        """The longest that a call like the current one has taken."""
        return self._cells[self._SLOWEST + int(self._cells[self._CALL])]


class Worker:
    """The parent's handle on the process, which leads a process group of its own."""

    def __init__(self, work: Work, heartbeat: Heartbeat, show_output: bool) -> None:
        self._heartbeat = heartbeat
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._pipe, far_end = Pipe()
        self._status: int | None = None
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = _fork()
        if self._pid == 0:
            self._pipe.close()
            _live(work, far_end, self._log.fileno(), show_output)
        far_end.close()
        with suppress(OSError):  # Both try, since either may run first.
            os.setpgid(self._pid, self._pid)
        # However this process ends, its pipes close. A thread in the worker could not be relied on
        # to notice: it would never run while the engine is busy in C code.
        self._warden = subprocess.Popen(
            _KILL_THE_GROUP_ONCE_STDIN_CLOSES,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=self._pid,
        )
        self._poller = select.poll()
        self._poller.register(self._pipe, select.POLLIN)

    def perform(
        self, order: object, hear: Tell, timeout: float, short_timeout: bool = False
    ) -> Any:
        """The work's result, or else `Crashed`, after which the worker is of no more use.

        With `short_timeout`, a call counts as hung once it is far slower than any call has been.
        """
        self._heartbeat.clear()
        with suppress(OSError):
            self._pipe.send(order)
        while True:
            message = self._receive()
            if isinstance(message, _Done):
                return message.result
            if isinstance(message, AdapterError):
                raise message
            if message is not None:
                hear(message)
            if crash := self._crash(timeout, short_timeout, silent=message is None):
                return crash

    def _crash(self, timeout: float, short_timeout: bool, silent: bool) -> Crashed | None:
        heartbeat = self._heartbeat
        if silent and (how := self._death()):
            detail = f"ended the process ({how})."
            return Crashed(heartbeat.call, "exits", detail, "", self._last_words())
        limit = timeout
        if short_timeout:
            limit = min(timeout, max(_LEAST_WAIT, _TIMES_THE_SLOWEST * heartbeat.slowest))
        if heartbeat.waited > limit:
            detail = f"did not return within the timeout of {timeout:g} s."
            return Crashed(heartbeat.call, "hangs", detail, "", self._stack())
        return None

    def _receive(self) -> Any:
        """The next message, or None if there is none for a moment."""
        try:
            return self._pipe.recv() if self._poller.poll(_POLL_MILLISECONDS) else None
        except (EOFError, OSError):
            time.sleep(0.001)
            return None

    def _death(self) -> str | None:
        """How the process ended, if it has."""
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if not pid:
            return None
        self._status = code = os.waitstatus_to_exitcode(status)
        return f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def _last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - _LOG_BYTES))
        return _without_our_frames(self._log.read().decode(errors="replace"))

    def _stack(self) -> str:
        """Where the engine is now."""
        before = last = self._last_words()
        os.kill(self._pid, signal.SIGUSR1)
        for _ in range(_LOOKS_AT_A_DUMP):  # Until the dump has begun, and ended.
            time.sleep(_POLL_MILLISECONDS / 1000)
            previous, last = last, self._last_words()
            if before != previous == last:
                break
        return last

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._warden.communicate()
        self._pipe.close()
        self._log.close()


def _fork() -> int:
    """Ctrl-C is put off meanwhile. Raised in one of Python's fork handlers, it would be lost."""
    interrupts: list[int] = []
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore", category=DeprecationWarning))
        if threading.current_thread() is threading.main_thread():
            usual = signal.signal(signal.SIGINT, lambda number, frame: interrupts.append(number))
            stack.callback(signal.signal, signal.SIGINT, usual)
        pid = os.fork()
    if interrupts and pid:
        signal.raise_signal(signal.SIGINT)
    return pid


def _without_our_frames(log: str) -> str:
    """A stack dump lists the innermost frame first, so all that follows the runner is ours."""
    lines = log.splitlines(keepends=True)
    ours = (at for at, line in enumerate(lines) if _RUNNER in line)
    return "".join(lines[: next(ours, None)][-_LOG_LINES:])


def _live(work: Work, pipe: Connection, log: int, show_output: bool) -> NoReturn:
    """The whole life of the child. It must never return into the parent's code."""
    try:
        _settle_in(log, show_output)
        while True:
            order = pipe.recv()
            os.ftruncate(log, 0)
            try:
                pipe.send(_Done(work(order, pipe.send)))
            except AdapterError as fault:
                pipe.send(AdapterError(str(fault)))
    except EOFError:
        pass
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _settle_in(log: int, show_output: bool) -> None:
    os.setpgid(0, 0)
    gc.freeze()  # Or each full collection would walk, and so copy, all that the parent imported.
    gc.set_threshold(10_000)
    for stream, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(2 if show_output else log, stream)
        setattr(sys, name, open(stream, "w", buffering=1, errors="replace", closefd=False))  # noqa: SIM115
    # pytest's own log handlers would otherwise keep every record of a night's search.
    root = logging.getLogger()
    root.handlers = [each for each in root.handlers if "pytest" not in type(each).__module__]
    faulthandler.enable(log)
    faulthandler.register(signal.SIGUSR1, log)
    warnings.simplefilter("default")  # Under `-W error`, a warning would pass for a crash.
