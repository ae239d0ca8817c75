"""Runs a search with the corpus off, up to its first failure."""

import os
import time
from collections.abc import Callable
from contextlib import suppress

from attrs import define

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding
from stepcheck.run.sandbox import Sandbox
from stepcheck.search.budget import Searches
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job, Listener, Spent
from stepcheck.search.reproducer import Reducer
from stepcheck.search.settings import Settings
from stepcheck_spec.engine import Engine
from stepcheck_spec.scenario import Scenario


class _Found(BaseException):
    pass


@define
class Hunt(Listener):
    wanted: Callable[[Finding], bool]
    watch: Callable[[int], object]
    """It is told after each scenario how many have been played."""
    finding: Finding | None = None
    scenarios: int = 0
    cpu_seconds: float = 0
    """Of the search and of the engine's process together."""

    def played(self) -> None:
        self.scenarios += 1
        self.watch(self.scenarios)
        if self.finding:
            raise _Found

    def found(self, finding: Finding) -> None:
        if self.wanted(finding):
            self.finding = finding


def hunt(
    engine: type[Engine],
    *,
    seed: int = 0,
    scenarios: int | None = None,
    seconds: float | None = None,
    wanted: Callable[[Finding], bool] = lambda finding: True,
    draw: Callable[[Target], Scenario] | None = None,
    watch: Callable[[int], object] = lambda scenarios: None,
) -> Hunt:
    """Run the suite's own searches or, given `draw`, play whatever that draws."""
    result, target = Hunt(wanted, watch), Target(engine.__name__, engine)
    settings = Settings(seed=seed, scenarios=scenarios or 3200, seconds=seconds, corpus=False)
    before = cpu_time()
    with Sandbox(engine) as sandbox, suppress(_Found, Spent):
        harness = Harness(target, sandbox)
        if draw:
            timed = seconds and Allowance(deadline=time.time() + seconds)
            job = Job(harness, timed or Allowance(settings.scenarios), [result])
            while True:
                job.play(draw(target))
        for _, search in Searches(harness, settings, time.time(), [result]).jobs():
            search()
    result.cpu_seconds = cpu_time() - before
    return result


def shrunk(engine: type[Engine], finding: Finding) -> Finding:
    with Sandbox(engine) as sandbox:
        harness = Harness(Target(engine.__name__, engine), sandbox)
        return Reducer(harness, sandbox).reproducer(finding)


def cpu_time() -> float:
    """Of this process and of its ended children."""
    return sum(os.times()[2:4]) + time.process_time()
