"""The forked process in which an engine runs. Forking makes a restart cost no import."""

import faulthandler
import gc
import logging
import mmap
import os
import select
import signal
import sys
import tempfile
import threading
import time
import traceback
import warnings
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from attrs import evolve

from stepcheck.runner import Observer, play
from stepcheck.search.situations import Situations
from stepcheck_spec.checker import Checker
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.events import Event
from stepcheck_spec.scenario import Scenario

_CALLS = ("__init__", "submit", "abort", "reset_cache", "step", "close")
_POLL_MILLISECONDS = 20


class Pulse(Observer):
    """Which call the worker is in, and since when, in memory that both processes see."""

    _SINCE, _CALL, _STEP, _SLOWEST = range(4)

    def __init__(self) -> None:
        self._cells = memoryview(mmap.mmap(-1, 8 * (self._SLOWEST + len(_CALLS)))).cast("d")

    def calling(self, call: str | None) -> None:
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

    def __init__(self, engine: type[Engine], pulse: Pulse, show_output: bool) -> None:
        self._pulse = pulse
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._pipe, far_end = Pipe()
        self._status: int | None = None
        sys.stdout.flush()
        sys.stderr.flush()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()
        if self._pid == 0:
            self._pipe.close()
            _live(engine, far_end, pulse, self._log.fileno(), show_output)
        far_end.close()
        self._poller = select.poll()
        self._poller.register(self._pipe, select.POLLIN)

    def order(self, scenario: Scenario, stream: bool) -> None:
        """Ask for a scenario's outcome, and with `stream`, for each event before it."""
        self._pulse.clear()
        with suppress(OSError):
            self._pipe.send((scenario, stream))

    def receive(self) -> Any:
        """The next message, or None if there is none for a moment."""
        try:
            return self._pipe.recv() if self._poller.poll(_POLL_MILLISECONDS) else None
        except (EOFError, OSError):
            time.sleep(0.001)
            return None

    def death(self) -> str | None:
        """How the process ended, if it has."""
        pid, status = os.waitpid(self._pid, os.WNOHANG)
        if not pid:
            return None
        self._status = code = os.waitstatus_to_exitcode(status)
        return f"exit status {code}" if code >= 0 else f"signal {-code}, {signal.strsignal(-code)}"

    def last_words(self) -> str:
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 2**16))
        return _without_our_frames(self._log.read().decode(errors="replace"))

    def stack(self) -> str:
        """Where the engine is now."""
        before = last = self.last_words()
        os.kill(self._pid, signal.SIGUSR1)
        for _ in range(25):  # Until the dump has begun, and ended.
            time.sleep(0.02)
            previous, last = last, self.last_words()
            if before != previous == last:
                break
        return last

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._pipe.close()
        self._log.close()


def _without_our_frames(log: str) -> str:
    """A stack dump lists the innermost frame first, so all that follows the runner is ours."""
    lines = log.splitlines(keepends=True)
    ours = (at for at, line in enumerate(lines) if play.__code__.co_filename in line)
    return "".join(lines[: next(ours, None)][-20:])


class _Streamer(Observer):
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe

    def saw(self, event: Event, checker: Checker) -> None:
        self._pipe.send(event)


def _live(engine: type[Engine], pipe: Connection, pulse: Pulse, log: int, show: bool) -> NoReturn:
    """The whole life of the child. It must never return into the parent's code."""
    try:
        _settle_in(log, show)
        while True:
            scenario, stream = pipe.recv()
            os.ftruncate(log, 0)
            situations = Situations(scenario.config)
            streamers = [_Streamer(pipe)] if stream else []
            try:
                outcome = play(engine, scenario, pulse, situations, *streamers)
                twists = frozenset(situations.twists)
                pipe.send(evolve(outcome, situations=situations.reached, twists=twists))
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
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)
