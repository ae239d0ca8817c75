"""An exception in one of the engine's own threads, which Python would only print.

Such a thread is dead, and in production its work would stay undone. So the exception is kept, and
raised in the caller's thread once a call into the engine returns.
"""

import threading
import time
from typing import ClassVar

from stepcheck_spec.errors import AdapterError

_SECONDS_TO_END = 0.1


class BackgroundThreadError(Exception):
    """It has the frames of the exception that ended the thread."""


class ThreadWatch:
    """Listens from its creation until `stop`."""

    _worth_waiting: ClassVar[bool] = True
    """No longer, once an engine in this process has left a thread that does not end."""

    def __init__(self) -> None:
        self._errors: list[BaseException] = []
        self._before = set(threading.enumerate())
        self._hook, threading.excepthook = threading.excepthook, self._hear

    def check(self) -> None:
        if not self._errors:
            return
        error = self._errors.pop(0)
        if isinstance(error, AdapterError):
            raise error
        wrapped = BackgroundThreadError(f"{type(error).__name__}: {error}")
        raise wrapped.with_traceback(error.__traceback__) from error

    def wait(self) -> None:
        """Give the threads that the engine has started a moment to end."""
        deadline = time.monotonic() + _SECONDS_TO_END
        for thread in set(threading.enumerate()) - self._before:
            if ThreadWatch._worth_waiting and is_pythons(thread) and thread.is_alive():
                thread.join(max(0, deadline - time.monotonic()))
                ThreadWatch._worth_waiting = not thread.is_alive()

    def stop(self) -> None:
        threading.excepthook = self._hook

    def _hear(self, failure: threading.ExceptHookArgs) -> None:
        if failure.exc_value and not isinstance(failure.exc_value, SystemExit):
            self._errors.append(failure.exc_value)


def is_pythons(thread: threading.Thread) -> bool:
    """`threading` also lists threads that were started elsewhere, and has no hold on those."""
    return not isinstance(thread, threading._DummyThread)


def fork_would_lose_threads() -> bool:
    """A fork has only the thread that made it, so whatever waits for another would hang there."""
    ours = threading.main_thread(), threading.current_thread()
    return any(
        is_pythons(thread) and thread not in ours and not isinstance(thread, threading.Timer)
        for thread in threading.enumerate()
    )
