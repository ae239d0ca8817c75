"""One search's share of a run: it plays scenarios until its allowance is spent, and counts them."""

import math
import time
from collections.abc import Sequence

from attrs import define

from stepcheck.failures.findings import Finding
from stepcheck.run.terms import Terms
from stepcheck.search.harness import Harness, Played
from stepcheck.search.totals import Totals
from stepcheck_spec.scenario import Scenario

_COST_OF_A_NEW_HANG = 100
"""In scenarios, since it takes about as long as so many. The run fails, so none is missed."""
_MOST_STEPS, _MOST_PATIENCES = 8000, 250
"""No load comes near these, unless the engine's own limits have blown it up."""
_SECONDS_OF_GRACE = 2


class Spent(BaseException):
    """A search has used its allowance. It is no Exception, so that Hypothesis lets it through."""


@define
class Allowance:
    """A number of scenarios, which makes a run repeatable, or a deadline, or both."""

    scenarios: float = math.inf
    deadline: float = math.inf
    seconds_each: float = math.inf
    """A scenario that takes longer is cut, or one huge one could use up the whole run."""

    def spend(self, patience: int) -> Terms:
        """Take one scenario from it, and say how far that may go. Or raise `Spent`."""
        if self.scenarios <= 0 or time.time() >= self.deadline:
            raise Spent
        self.scenarios -= 1
        return Terms(
            steps=max(_MOST_STEPS, _MOST_PATIENCES * patience),
            seconds=self.seconds_each,
            deadline=self.deadline + _SECONDS_OF_GRACE,
        )


class Listener:
    """Hears of a search as it goes."""

    def played(self) -> None:
        """One more scenario has been counted."""

    def found(self, finding: Finding) -> None:
        """A new failure is the smallest of its symptom so far."""


class Job:
    def __init__(
        self, harness: Harness, allowance: Allowance | None, listeners: Sequence[Listener] = ()
    ) -> None:
        """With no allowance it plays stored scenarios, each to its end."""
        self.target = harness.target
        self.accepting = harness.accepting
        self.totals = Totals()
        self._harness = harness
        self._allowance = allowance
        self._listeners = listeners

    def play(self, scenario: Scenario) -> Played:
        """Raises `Spent` in place of playing one scenario too many."""
        allowance = self._allowance
        terms = allowance.spend(self.target.profile.patience) if allowance else Terms()
        results = self._harness.play(scenario, terms)
        for played in results:
            self._count(played)
            if allowance and played.new and played.outcome.hung and not self.accepting:
                allowance.scenarios -= _COST_OF_A_NEW_HANG
        return results[-1]

    def _count(self, played: Played) -> None:
        totals = self.totals
        totals.count(played, self.target.largest_request(played.scenario.config))
        for finding in played.new if self.accepting else played.new[:1]:
            if totals.findings.keep(finding):
                for listener in self._listeners:
                    listener.found(finding)
        if self.accepting:
            totals.samples.offer(self.target, played.scenario, played.outcome)
        for listener in self._listeners:
            listener.played()
