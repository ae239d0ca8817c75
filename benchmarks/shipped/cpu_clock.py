"""Makes `time.time` count CPU seconds, so that a busy machine does not shorten a search.

The search shares its time among its jobs by that clock, and plays in forked workers, one at a time.
So the clock adds two counts in shared memory: the search's own, and that of its workers. Each
process brings its count up to date when it asks for the time, as a worker does in every run.
"""

import mmap
import os
import time
from collections.abc import Callable
from struct import calcsize

_SEARCH, _WORKERS = _COUNTS = range(2)


class _Clock:
    def __init__(self) -> None:
        self._counts = memoryview(mmap.mmap(-1, calcsize("d") * len(_COUNTS))).cast("d")
        self._own, self._counted = _SEARCH, time.process_time()

    def after_a_fork(self) -> None:
        self._own, self._counted = _WORKERS, time.process_time()

    def spent(self) -> float:
        before, self._counted = self._counted, time.process_time()
        self._counts[self._own] += self._counted - before
        return sum(self._counts)


def install() -> Callable[[], float]:
    """For the rest of this process. Returns what tells the CPU seconds since this call."""
    clock, epoch = _Clock(), time.time()
    os.register_at_fork(after_in_child=clock.after_a_fork)
    time.time = lambda: epoch + clock.spent()
    return clock.spent
