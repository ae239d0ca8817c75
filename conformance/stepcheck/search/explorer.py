"""The guided search: fresh scenarios, and mutants of those that reached a rare situation."""

from collections.abc import Iterator

from attrs import define

from stepcheck.lab import Lab
from stepcheck.search.dice import Dice
from stepcheck.search.generate import generate
from stepcheck.search.mutate import mutate
from stepcheck.search.situations import Moment
from stepcheck_spec.scenario import Scenario

_WARM_UP = 60
_MUTANTS = 0.6
_CONTESTANTS = 6


@define
class _Lead:
    """A situation, and the cheapest scenario known to reach it."""

    scenario: Scenario
    moment: Moment
    cost: int
    visits: int = 1
    """How many scenarios have reached it or been spent on it."""


class Explorer:
    """Keeps one scenario per situation. There are finitely many, so its memory is bounded."""

    def __init__(self, lab: Lab, dice: Dice) -> None:
        self._lab = lab
        self._dice = dice
        self._by_situation: dict[int, _Lead] = {}
        self._leads: list[_Lead] = []
        self._played = 0

    def explore(self) -> None:
        """Play one more scenario."""
        subject, dice = self._lab.subject, self._dice
        if self._played < _WARM_UP or not self._leads or not dice.chance(_MUTANTS):
            self.play(generate(subject, dice))
            return
        contestants = (dice.pick(self._leads) for _ in range(_CONTESTANTS))
        lead = min(contestants, key=lambda lead: lead.visits * lead.cost)
        lead.visits += 1
        self.play(mutate(subject, dice, lead.scenario, lead.moment))

    def play(self, scenario: Scenario) -> None:
        self._played += 1
        outcome = self._lab.play(scenario)
        if outcome.violation:  # Its mutants would mostly fail the same way, and hide other bugs.
            return
        cost = outcome.steps * scenario.config.ranks + 4 * len(scenario.requests)
        for situation, moment in outcome.situations.items():
            lead = self._by_situation.get(situation)
            if lead is None:
                self._by_situation[situation] = lead = _Lead(scenario, moment, cost)
                self._leads.append(lead)
                continue
            lead.visits += 1
            # A little slack lets a lead drift, so that its mutants are not the same for ever.
            if cost <= lead.cost + 2:
                lead.scenario, lead.moment, lead.cost = scenario, moment, min(cost, lead.cost)

    def keepsakes(self) -> Iterator[Scenario]:
        """What a later search should start from, the rarest first."""
        leads = sorted(self._leads, key=lambda lead: lead.visits)
        yield from {id(lead.scenario): lead.scenario for lead in leads}.values()
