"""An asyncio loop that runs one step at a time, on a clock of its own.

lmdeploy is a handful of tasks that sleep, poll and time out, and it orders its queue and its cache
by the time. Here no real time passes: when every task waits, the clock jumps to the next timer. So
the tasks run unchanged, at full speed, and in the same order in every run.
"""

import asyncio
import selectors
from collections.abc import Callable

STEP_SECONDS = 0.1
"""As long as lmdeploy backs off when it can schedule nothing, so that it tries in every step."""
_TICK_SECONDS = 1e-8


class _NeverWaits(selectors.SelectSelector):
    def __init__(self, skip: Callable[[float], None]) -> None:
        super().__init__()
        self._skip = skip

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self._skip(timeout or 0)
        return []


class SteppedLoop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._now = 0.0
        self._steps = 0
        super().__init__(_NeverWaits(self._skip))

    def _skip(self, seconds: float) -> None:
        self._now += seconds

    def time(self) -> float:
        return self._now

    def perf_counter(self) -> float:
        """As with the real one, no two readings are the same."""
        self._skip(_TICK_SECONDS)
        return self._now

    def step(self) -> None:
        self._steps += 1
        self.call_at(self._steps * STEP_SECONDS, self.stop)
        self.run_forever()

    async def middle_of_next_step(self) -> None:
        """By then, what the client did before that step has been handled."""
        await asyncio.sleep((self._steps + 0.5) * STEP_SECONDS - self._now)

    def shut_down(self) -> None:
        """A task that is cancelled may start another, or wait for one, as it cleans up."""
        while tasks := asyncio.all_tasks(self):
            for task in tasks:
                task.cancel()
            self.step()
        self.close()


class LoopTime:
    """Stands in for the module `time`, in modules that run on a `SteppedLoop`."""

    @staticmethod
    def perf_counter() -> float:
        loop = asyncio.get_running_loop()
        assert isinstance(loop, SteppedLoop)
        return loop.perf_counter()
