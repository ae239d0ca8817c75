"""The parent of an engine's process, which sees to it that nothing outlives the suite.

A process that is killed cannot clean up, but its sockets close. So the suite holds one end of a
lifeline, and the reaper waits at the other. A byte from the suite asks for the engine's stack. The
reaper's one message is the exit status. Usage: reaper.py LIFELINE COMMAND...
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

_PR_SET_CHILD_SUBREAPER = 36


def fork_under_reaper(lifeline: int) -> None:
    """Returns only in the child, which leads a process group. This process becomes its reaper."""
    if sys.platform == "linux":  # Even a descendant that leaves the group then falls to us.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    engine = os.fork()
    with suppress(OSError):  # Both try, since either may run first.
        os.setpgid(engine, engine)
    if not engine:
        os.close(lifeline)
        return
    try:
        threading.Thread(target=_watch, args=(lifeline, engine), daemon=True).start()
        status = os.waitstatus_to_exitcode(os.waitpid(engine, 0)[1])
        _end_descendants(engine)
        os.write(lifeline, str(status).encode())
    finally:
        os._exit(0)


def _watch(lifeline: int, engine: int) -> None:
    with suppress(OSError):
        while os.read(lifeline, 1):
            _signal_group(engine, signal.SIGUSR1)
    _signal_group(engine, signal.SIGKILL)


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def _end_descendants(engine: int) -> None:
    _signal_group(engine, signal.SIGKILL)
    while orphans := _children():
        for orphan in orphans:
            with suppress(PermissionError):
                os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)


def _children() -> list[int]:
    children = []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError, ValueError):
            _state, parent, *_ = (folder / "stat").read_bytes().rpartition(b")")[2].split()
            if int(parent) == os.getpid():
                children.append(int(folder.name))
    return children


def _become(command: list[str]) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execv(command[0], command)
    except OSError as error:
        sys.exit(f"cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    fork_under_reaper(int(sys.argv[1]))
    _become(sys.argv[2:])
