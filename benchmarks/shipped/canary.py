"""Tells whether an edit was reached, and whether its faulty condition came about.

A miss has three causes, which need different remedies: the search never ran the code, never met the
condition, or no rule saw the effect. The edits run in a sandbox's worker, which may crash, so the
marks are kept in memory that it shares with the process that forked it.
"""

import mmap
from typing import TypeVar

T = TypeVar("T")

_REACHED, _TRIGGERED = _MARKS = range(2)


class Canary:
    def __init__(self) -> None:
        self._marks = mmap.mmap(-1, len(_MARKS))

    def __call__(self, condition: object) -> bool:
        """The edit is reached, and triggered if the condition holds. Returns whether it does."""
        self._marks[_REACHED] = True
        if condition:
            self._marks[_TRIGGERED] = True
        return bool(condition)

    def instead(self, mended: T, shipped: T) -> T:
        """Returns what the faulty release computed. It is triggered where that differs."""
        self(mended != shipped)
        return shipped

    @property
    def reached(self) -> bool:
        return bool(self._marks[_REACHED])

    @property
    def triggered(self) -> bool:
        return bool(self._marks[_TRIGGERED])
