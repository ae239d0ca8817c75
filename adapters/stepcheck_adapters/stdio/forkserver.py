"""Forks a Python adapter's server for each worker, so that a restart costs no import.

This is no part of the protocol. It is how `--python` arranges its processes, and it mirrors a run
in one interpreter: the class is imported once, and the instances live in forks.
"""

import gc
import os
import signal
import socket
import subprocess
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from stepcheck_adapters.stdio.process import Ends, run_command
from stepcheck_adapters.stdio.reaper import fork_under_reaper


class ForkServer:
    """The suite's side. It runs the command for this process, and has it fork for any other."""

    _door: socket.socket

    def __init__(self, command: Sequence[str], folder: Path) -> None:
        self._command, self._folder = command, folder
        self._home = os.getpid()

    def start(self, ends: Ends) -> subprocess.Popen[bytes] | None:
        if os.getpid() != self._home:
            with suppress(OSError):  # The ends then close, as those of a dead process do.
                socket.send_fds(self._door, [b"."], ends)
            return None
        self._door, far_end = socket.socketpair()
        weakref.finalize(self, self._door.close)
        with far_end:
            door = far_end.fileno()
            return run_command([*self._command, str(door)], self._folder, ends, [door])


def fork_on_demand(door: int) -> bool:
    """The server's side. Returns False at once, and True in each fork, with new stdio."""
    if os.fork():
        os.close(door)
        return False
    gc.freeze()  # Or each full collection would walk, and so copy, all that was imported.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=door) as orders:
        while ends := socket.recv_fds(orders, 1, len(Ends._fields))[1]:
            if not os.fork():
                break
            for end in ends:
                os.close(end)
        else:
            os._exit(0)
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    *streams, lifeline = ends
    for number, end in enumerate(streams):
        os.dup2(end, number)
        os.close(end)
    fork_under_reaper(lifeline)
    return True
