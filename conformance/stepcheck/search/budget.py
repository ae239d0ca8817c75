"""The searches of a run, and how its scenarios or its time are shared among them.

A run is cut into jobs, which any xdist worker may take. With a count of scenarios, each job's seed
and allowance depend on the job alone, so the run is the same on any number of workers. With a time,
each worker has one guided search of its own, and the short searches fill the end.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from typing import TypeVar

from attrs import frozen

from stepcheck.generators.exhaustive import SCOPES
from stepcheck.scenarios.choices import Choices
from stepcheck.search import corpus
from stepcheck.search.focus import Focus
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job, Listener, Spent
from stepcheck.search.lanes import Lanes
from stepcheck.search.properties import search_rule
from stepcheck.search.settings import Settings
from stepcheck.search.totals import Exhausted, Totals


class _Kind(Enum):
    GUIDED = auto()
    BY_RULE = auto()
    EXHAUSTIVE = auto()


_SHARES_OF_A_COUNT = {_Kind.GUIDED: 0.74, _Kind.BY_RULE: 0.2, _Kind.EXHAUSTIVE: 0.06}
_SHARES_OF_A_TIME = {_Kind.GUIDED: 0.85, _Kind.BY_RULE: 0.1, _Kind.EXHAUSTIVE: 0.05}
_SCENARIOS_PER_GUIDED_SEARCH, _MOST_GUIDED_SEARCHES = 1500, 16
"""A longer search learns more, and several shorter ones keep more workers busy."""
_SHARE_FOR_THE_KEPT_CORPUS = 0.2
_KEEP_EVERY_SECONDS = 60
_MOST_FOR_THE_BUILT_IN = 0.3
"""Of a time. A slow engine would otherwise play nothing else."""
_SHARE_OF_ONE_SCENARIO, _LEAST_SECONDS_EACH = 1 / 60, 0.3

T = TypeVar("T")
Search = Callable[[Job], None]


@frozen
class Worker:
    """This process among the xdist workers."""

    name: str = "main"
    count: int = 1
    place: int | None = None
    """Its place among workers that share no folder, and so cannot take each other's jobs."""

    def own(self, jobs: Mapping[str, T]) -> dict[str, T]:
        """The jobs that it may do."""
        if self.place is None:
            return dict(jobs)
        return dict(list(jobs.items())[self.place :: self.count])


@frozen
class Searches:
    harness: Harness
    settings: Settings
    started: float
    listeners: Sequence[Listener] = ()
    worker: Worker = Worker()

    def jobs(self) -> Iterator[tuple[str, Callable[[], Totals]]]:
        """Each job's name, and what does it."""
        if self.settings.corpus:
            yield "built-in", self._play_the_built_in
        guided = self._guided_searches()
        for index in range(guided):
            yield f"guided-{index}", self._job(partial(self._guide, index), _Kind.GUIDED, guided)
        strains = self._focus.strains(self.harness.target.profile)
        for rule, shapes in strains.items():
            search = partial(search_rule, rule, shapes, self.settings.seed)
            yield f"rule-{rule}", self._job(search, _Kind.BY_RULE, len(strains))
        if not self.settings.focus:
            yield "exhaustive", self._job(_exhaust, _Kind.EXHAUSTIVE, 1)

    @property
    def _focus(self) -> Focus:
        return Focus.of(self.settings.focus, self.harness.target.profile)

    def _guided_searches(self) -> int:
        if self.settings.seconds:
            return self.worker.count
        scenarios = self.settings.scenarios * _SHARES_OF_A_COUNT[_Kind.GUIDED]
        return min(math.ceil(scenarios / _SCENARIOS_PER_GUIDED_SEARCH), _MOST_GUIDED_SEARCHES)

    def _job(self, search: Search, kind: _Kind, among: int) -> Callable[[], Totals]:
        """Its allowance is worked out when it begins, since that may be a time from then."""
        return lambda: self._run(search, self._allowance(kind, among))

    def _allowance(self, kind: _Kind, among: int) -> Allowance:
        seconds = self.settings.seconds
        if seconds is None:
            return Allowance(self.settings.scenarios * _SHARES_OF_A_COUNT[kind] / among)
        share, end = seconds * _SHARES_OF_A_TIME[kind], self.started + seconds
        if kind is _Kind.GUIDED:
            end = self.started + share
        elif kind is _Kind.BY_RULE:
            end = min(end, time.time() + share * self.worker.count / among)
        each = max(_LEAST_SECONDS_EACH, seconds * _SHARE_OF_ONE_SCENARIO)
        return Allowance(deadline=end, seconds_each=each)

    def _run(self, search: Search, allowance: Allowance) -> Totals:
        job = Job(self.harness, allowance, self.listeners)
        with suppress(Spent):
            search(job)
        job.totals.generated = job.totals.scenarios - job.totals.cut
        return job.totals

    def _play_the_built_in(self) -> Totals:
        job, seconds = Job(self.harness, None, self.listeners), self.settings.seconds or math.inf
        for scenario in corpus.built_in(job.target):
            if time.time() < self.started + seconds * _MOST_FOR_THE_BUILT_IN:
                job.play(scenario)
            else:
                job.totals.unplayed += 1
        return job.totals

    def _guide(self, index: int, job: Job) -> None:
        settings = self.settings
        # Workers on other machines number their jobs alike, so a timed seed names the worker.
        choices = Choices(f"{settings.seed} {self.worker.name if settings.seconds else index}")
        search = Lanes(job, choices, self._focus)
        if settings.seconds and settings.corpus and not settings.focus:
            self._go_on_from_the_last_run(search, index, settings.seconds)
        while True:
            search.explore()

    def _go_on_from_the_last_run(self, search: Lanes, index: int, seconds: float) -> None:
        """Start from what the last timed run kept, and keep what this one reaches."""
        path = self.settings.kept_corpus / f"explorer-{index}.jsonl"
        replay_until = time.time() + seconds * _SHARE_FOR_THE_KEPT_CORPUS
        for scenario in corpus.kept(self.harness.target, path):
            if time.time() > replay_until:
                break
            search.play(scenario)
        while True:
            due = time.time() + _KEEP_EVERY_SECONDS
            try:
                while time.time() < due:
                    search.explore()
            finally:
                corpus.keep(path, search.corpus())


def _exhaust(job: Job) -> None:
    """The totals name the last scope that was finished before the allowance ran out."""
    for scope in SCOPES:
        conforming = [
            job.play(each).outcome.violation is None for each in scope.scenarios(job.target)
        ]
        job.totals.exhausted = Exhausted(
            scope.describe(job.target), len(conforming), sum(conforming)
        )
