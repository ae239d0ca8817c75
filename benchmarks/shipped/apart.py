"""Calls a function in a forked process, since an edit to an engine can never be undone.

The process is a copy of its parent at the time of the fork. So it costs no second import, and an
edit that the parent makes later does not reach it.
"""

import multiprocessing
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import TypeVar

A = TypeVar("A")
R = TypeVar("R")


class ForkError(Exception):
    """The function raised. The message is its traceback."""


@contextmanager
def apart(function: Callable[[A], R]) -> Iterator[Callable[[A], R]]:
    """The same function, in one process for all its calls."""
    near, far = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(target=_serve, args=(function, far, near))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        process.start()
    far.close()

    def call(argument: A) -> R:
        near.send(argument)
        result: R | ForkError = near.recv()
        if isinstance(result, ForkError):
            raise result
        return result

    try:
        yield call
    finally:
        process.kill()
        process.join()
        near.close()


def once_apart(function: Callable[[], R]) -> R:
    with apart(lambda _: function()) as call:
        return call(None)


def _serve(function: Callable[[A], R], pipe: Connection, parent_s_end: Connection) -> None:
    parent_s_end.close()
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        while True:
            argument = pipe.recv()
            try:
                result: R | ForkError = function(argument)
            except Exception:
                result = ForkError(traceback.format_exc())
            pipe.send(result)
