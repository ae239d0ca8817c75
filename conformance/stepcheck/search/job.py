"""One search's share of a run: it plays scenarios until its allowance is spent, and counts them."""

import math
import time
from collections.abc import Sequence

from attrs import define

from stepcheck.failures.findings import Finding
from stepcheck.failures.traits import traits_of
from stepcheck.search.harness import Harness, Played
from stepcheck.search.totals import Sample, Totals
from stepcheck_spec.scenario import Scenario

_COST_OF_A_HANG = 100
"""In scenarios. Even with the short timeout, a hang takes about as long as so many."""


class Spent(BaseException):
    """A search has used its allowance. It is no Exception, so that Hypothesis lets it through."""


@define
class Allowance:
    """A number of scenarios, which makes a run repeatable, or a deadline, or both."""

    scenarios: float = math.inf
    deadline: float = math.inf

    def spend(self) -> None:
        """Take one scenario from it, or raise `Spent`."""
        if self.scenarios <= 0 or time.time() >= self.deadline:
            raise Spent
        self.scenarios -= 1


class Listener:
    """Hears of a search as it goes."""

    def played(self) -> None:
        """One more scenario has been counted."""

    def found(self, finding: Finding) -> None:
        """A new failure is the smallest of its symptom so far."""


class Job:
    def __init__(
        self,
        harness: Harness,
        allowance: Allowance,
        listeners: Sequence[Listener] = (),
        accepting: bool = False,
    ) -> None:
        """With `accepting`, its failures are about to become known, and it keeps samples."""
        self.target = harness.target
        self.totals = Totals()
        self.accepting = accepting
        self._harness = harness
        self._allowance = allowance
        self._listeners = listeners

    def play(self, scenario: Scenario, excusable: bool = True) -> Played:
        """Raises `Spent` in place of playing one scenario too many."""
        self._allowance.spend()
        results = self._harness.play(scenario, excusable)
        for played in results:
            self._count(played)
        return results[-1]

    def _count(self, played: Played) -> None:
        scenario, outcome, totals = played.scenario, played.outcome, self.totals
        totals.count(scenario.config, self.target.largest_request(scenario.config), outcome)
        if outcome.hung:
            self._allowance.scenarios -= _COST_OF_A_HANG
        if played.finding and totals.findings.keep(played.finding):
            for listener in self._listeners:
                listener.found(played.finding)
        if self.accepting and not outcome.violation and totals.wants_as_sample(scenario, outcome):
            traits = traits_of(self.target, scenario, outcome)
            totals.samples.append(Sample(scenario, traits, outcome.exercised))
        for listener in self._listeners:
            listener.played()
