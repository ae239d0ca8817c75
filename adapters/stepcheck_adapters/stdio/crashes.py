"""An exception's way across the pipe. On arrival it reads as it would have in this process."""

import traceback
from collections.abc import Iterator
from types import FrameType, FunctionType, TracebackType
from typing import cast

from stepcheck_adapters.stdio.messages import Crash, Frame

_MOST_FRAMES = 32


class RemoteError(Exception):
    """The base of the classes that are named after an engine's exceptions."""

    def __init__(self, crash: Crash) -> None:
        super().__init__(crash.message)
        self.crash = crash

    @staticmethod
    def of(crash: Crash) -> "RemoteError":
        return cast(RemoteError, type(crash.type, (RemoteError,), {})(crash))

    def remote_traceback(self) -> TracebackType | None:
        inner = None
        for frame in reversed(self.crash.frames[-_MOST_FRAMES:]):
            inner = TracebackType(inner, _stand_in(frame), -1, frame.line)
        return inner


def describe(error: BaseException) -> Crash:
    """Without the frame that caught it."""
    frames = traceback.extract_tb(error.__traceback__)[1:][-_MOST_FRAMES:]
    return Crash(
        type(error).__name__,
        str(error),
        tuple(Frame(each.filename, each.lineno or 0, each.name) for each in frames),
    )


def _stand_in(frame: Frame) -> FrameType:
    """A traceback takes only real frames, and a generator has one without running."""
    code = _nothing.__code__.replace(co_filename=frame.file, co_name=frame.function)
    return cast(FrameType, FunctionType(code, {})().gi_frame)


def _nothing() -> Iterator[None]:
    yield
