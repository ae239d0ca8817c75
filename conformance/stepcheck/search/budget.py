"""The searches of a run, and how its scenarios or its time are shared among them."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

from attrs import Factory, frozen

from stepcheck.failures.findings import Exhausted, Tally
from stepcheck.generators.exhaustive import SCOPES
from stepcheck.scenarios.choices import Choices
from stepcheck.search import corpus
from stepcheck.search.guided import Explorer
from stepcheck.search.harness import Allowance, Lab, Spent
from stepcheck.search.properties import SEARCHES
from stepcheck.search.settings import Settings
from stepcheck_spec.rules.catalogue import applicable

_OF_A_COUNT = {"explore": 0.74, "rules": 0.2, "exhaust": 0.06}
_OF_A_TIME = {"explore": 0.85, "rules": 0.1, "exhaust": 0.05}
_PER_EXPLORER = 1500
_MOST_EXPLORERS = 16
_KEEP_EVERY_SECONDS = 60

Job = Callable[[], Tally]


@frozen
class Seat:
    """This process among the xdist workers."""

    name: str = "main"
    workers: int = 1


@frozen
class Searches:
    """Jobs for whichever worker is free. With a count, their results do not depend on which."""

    lab: Lab
    settings: Settings
    started: float
    seat: Seat = Seat()
    stored: corpus.Stored = Factory(corpus.Stored)

    def jobs(self) -> Iterator[tuple[str, Job]]:
        lab, seed = self.lab, self.settings.seed
        yield "corpus", partial(self._run, self._play_stored, Allowance)
        explorers = self._explorers()
        for index in range(explorers):
            yield f"explore-{index}", self._job(partial(self._explore, index), "explore", explorers)
        rules = self._rules()
        for rule in rules:
            yield rule, self._job(partial(SEARCHES[rule].run, lab, seed), "rules", len(rules))
        yield "exhaust", self._job(self._exhaust, "exhaust", 1)

    def _rules(self) -> list[str]:
        ids = {rule.id for rule in applicable(self.lab.target.profile)}
        return [rule for rule in SEARCHES if rule in ids]

    def _explorers(self) -> int:
        if self.settings.seconds:
            return self.seat.workers
        wanted = self.settings.scenarios * _OF_A_COUNT["explore"] / _PER_EXPLORER
        return min(math.ceil(wanted), _MOST_EXPLORERS)

    def _job(self, search: Callable[[], None], kind: str, among: int) -> Job:
        return partial(self._run, search, partial(self._allowance, kind, among))

    def _allowance(self, kind: str, among: int) -> Allowance:
        seconds = self.settings.seconds
        if seconds is None:
            return Allowance(self.settings.scenarios * _OF_A_COUNT[kind] / among)
        if kind == "explore":
            return Allowance(deadline=self.started + seconds * _OF_A_TIME[kind])
        share = seconds * _OF_A_TIME[kind] * self.seat.workers / among
        end = self.started + seconds
        return Allowance(deadline=end if kind == "exhaust" else min(end, time.time() + share))

    def _run(self, search: Callable[[], None], allowance: Callable[[], Allowance]) -> Tally:
        self.lab.tally, self.lab.allowance = Tally(), allowance()
        with suppress(Spent):
            search()
        return self.lab.tally

    def _play_stored(self) -> None:
        for scenario in self.stored.passing:
            self.lab.play(scenario, excusable=False)
        for scenario in self.stored.scenarios:
            self.lab.play(scenario)

    def _explore(self, index: int) -> None:
        settings = self.settings
        # Workers on other machines have boards of their own, so a timed seed names the worker.
        choices = Choices(f"{settings.seed} {self.seat.name if settings.seconds else index}")
        explorer = Explorer(
            self.lab, choices, {rule: SEARCHES[rule].shapes for rule in self._rules()}
        )
        if settings.seconds and settings.corpus:
            self._resume(explorer, index, time.time() + settings.seconds / 5)
        while True:
            explorer.explore()

    def _resume(self, explorer: Explorer, index: int, replay_until: float) -> None:
        """Start from what the last timed run kept, and keep what this one reaches."""
        path = self.settings.folder / "corpus" / f"explorer-{index}.jsonl"
        for scenario in corpus.kept(self.lab.target, path):
            if time.time() > replay_until:
                break
            explorer.play(scenario)
        while True:
            due = time.time() + _KEEP_EVERY_SECONDS
            try:
                while time.time() < due:
                    explorer.explore()
            finally:
                corpus.keep(path, explorer.keepsakes())

    def _exhaust(self) -> None:
        for scope in SCOPES:
            played = [
                self.lab.play(each).violation is None for each in scope.scenarios(self.lab.target)
            ]
            bounds = scope.describe(self.lab.target)
            self.lab.tally.exhausted = Exhausted(bounds, len(played), sum(played))
