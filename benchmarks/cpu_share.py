"""How much of a search's CPU time goes to the engine and its adapter, and not to the suite."""

import argparse
import time
from collections.abc import Callable, Sequence
from multiprocessing.sharedctypes import RawValue
from pathlib import Path
from typing import Any

from benchmarks.hunt import hunt
from stepcheck import Batch, Config, Engine, Executor, Sampled
from stepcheck.engines.registry import find_engine
from stepcheck_spec.features.catalogue import ACTIONS

SPENT = RawValue("d")
"""Shared with the engine's process."""


def timed(call: Callable[..., Any], sign: int = 1) -> Callable[..., Any]:
    def wrapper(*arguments: Any) -> Any:
        started = time.process_time()
        try:
            return call(*arguments)
        finally:
            SPENT.value += sign * (time.process_time() - started)

    return wrapper


class Deducting(Executor):
    """The executor is called from inside the engine, but its time is the suite's."""

    def __init__(self, executor: Executor) -> None:
        self._run = timed(executor.run, -1)
        self._collective = timed(executor.collective, -1)

    def run(self, batch: Batch) -> Sequence[Sampled]:
        return list(self._run(batch))

    def collective(self, rank: int, name: str) -> None:
        self._collective(rank, name)


def with_stopwatch(base: type[Engine]) -> type[Engine]:
    def build(self: Engine, config: Config, executor: Executor) -> None:
        base.__init__(self, config, Deducting(executor))

    calls = ("submit", "abort", "step", "close", *(action.method for action in ACTIONS))
    members = {name: timed(getattr(base, name)) for name in calls}
    return type(base.__name__, (base,), {**members, "__init__": timed(build)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine")
    parser.add_argument("--seconds", type=float, default=30)
    arguments = parser.parse_args()
    engine = with_stopwatch(find_engine(arguments.engine, Path.cwd()))
    result = hunt(engine, seconds=arguments.seconds, wanted=lambda finding: False)
    print(
        f"{result.scenarios:,} scenarios in {result.cpu_seconds:.1f} CPU s, "
        f"{SPENT.value / result.cpu_seconds:.0%} of it in the engine and its adapter"
    )


if __name__ == "__main__":
    main()
