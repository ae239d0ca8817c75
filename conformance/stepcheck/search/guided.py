"""The guided search: fresh scenarios, and mutants of those that reached a rare situation."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

from attrs import define

from stepcheck.engines.target import Target
from stepcheck.generators.mutate import ambush, mutate, probe
from stepcheck.generators.scenario import generate, regenerate
from stepcheck.run.coverage import LEAVING_BLOCKS, Moment, Situation, Transition
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Load, Shape
from stepcheck.search.harness import Lab
from stepcheck_spec.scenario import Scenario

_SHARES = {
    Load.TINY: 17,
    Load.MICE: 19,
    Load.DUEL: 11,
    Load.ECHO: 12,
    Load.SMALL: 11,
    Load.PATIENT: 8,
    Load.STREAM: 6,
    Load.WIDE: 6,
    Load.HERD: 5,
    Load.LONG: 7,
    Load.DEEP: 4,
    None: 24,
}
"""Of the work that goes to fresh scenarios. It is counted in steps, so that a run is repeatable.

The last share is for the rules that are seldom exercised, each in the shapes that strain it.
"""
_SELDOM = 0.08
_OVERHEAD = 10
_WARM_UP = 60
_FRESH = 0.45
_REDRAWN = 0.3
_LATEST = 0.3
"""How often to follow up the latest small scenario with a twist, while its trail is warm."""
_SMALL = 100
_FEW = 12
_SEQUELS: dict[int, tuple[Callable[[Target, Choices, Scenario, Moment], Scenario], float]] = {
    **dict.fromkeys(LEAVING_BLOCKS, (probe, 0.02)),
    Transition.PARTIAL_CHUNK: (ambush, 0.015),
    Transition.PARTIAL_CHUNK_AHEAD_OF_OTHERS: (ambush, 0.05),
}
"""What follows up a twist, and the share of all scenarios that may go to that."""


@define
class _Lead:
    """A situation, and the cheapest scenario known to reach it."""

    scenario: Scenario
    moment: Moment
    cost: int
    visits: int = 1
    """How many scenarios have reached it or been spent on it."""


def _cost(scenario: Scenario, steps: int) -> int:
    return steps * scenario.config.ranks + 4 * len(scenario.requests)


class Explorer:
    """Keeps one scenario per situation. There are finitely many, so its memory is bounded."""

    def __init__(self, lab: Lab, choices: Choices, strains: Mapping[str, Sequence[Shape]]) -> None:
        self._lab = lab
        self._choices = choices
        self._strains = strains
        self._by_situation: dict[Situation, _Lead] = {}
        self._by_transition: dict[int, list[_Lead]] = {}
        self._transitions: Counter[int] = Counter()
        self._occasions: Counter[int] = Counter()
        self._spent: Counter[Load | str | None] = Counter()
        self._latest: dict[int, _Lead] = {}
        self._played = 0

    def explore(self) -> None:
        """Play one more scenario."""
        target, choices = self._lab.target, self._choices
        if self._played < _WARM_UP or not self._transitions or choices.chance(_FRESH):
            self._play_fresh()
            return
        lead = self._choose()
        lead.visits += 1
        if choices.chance(_REDRAWN):
            self.play(regenerate(target, choices, lead.scenario))
        else:
            self.play(mutate(target, choices, lead.scenario, lead.moment))

    def _play_fresh(self) -> None:
        """The load that is furthest behind its share of the work goes next."""
        load = min(_SHARES, key=lambda load: self._spent[load] / _SHARES[load])
        rule = None if load else self._neglected_rule()
        shape = self._choices.pick(self._strains[rule]) if rule else Shape(load=load)
        scenario = generate(self._lab.target, self._choices, shape)
        before = self._lab.tally.steps
        self.play(scenario)
        for account in {load, rule or load}:
            self._spent[account] += _OVERHEAD + _cost(scenario, self._lab.tally.steps - before)

    def _neglected_rule(self) -> str | None:
        tally = self._lab.tally
        rules = [
            rule for rule in self._strains if tally.exercised[rule] < _SELDOM * tally.scenarios
        ]
        return min(rules, key=self._spent.__getitem__, default=None)

    def _choose(self) -> _Lead:
        """Two tournaments: for a rare twist, then for a rare and cheap situation with it."""
        choices, transitions = self._choices, list(self._transitions)
        transition = min(
            (choices.pick(transitions) for _ in range(4)), key=self._transitions.__getitem__
        )
        if choices.chance(_LATEST):
            return self._latest[transition]
        leads = (choices.pick(self._by_transition[transition]) for _ in range(3))
        return min(leads, key=lambda lead: lead.visits * lead.cost)

    def play(self, scenario: Scenario) -> None:
        """Play it, then follow up the twists that call for it, the rarer ones more surely."""
        situations = self._learn(scenario)
        if len(scenario.requests) > _FEW:
            return
        moments = {
            transition: at for (transition, _), at in situations.items() if transition in _SEQUELS
        }
        for transition, moment in moments.items():
            sequel, share = _SEQUELS[transition]
            if sequel is probe and not scenario.config.prefix_cache:
                continue
            self._occasions[transition] += 1
            if self._choices.chance(min(1, share * self._played / self._occasions[transition])):
                self._learn(sequel(self._lab.target, self._choices, scenario, moment))

    def _learn(self, scenario: Scenario) -> Mapping[Situation, Moment]:
        self._played += 1
        outcome = self._lab.play(scenario)
        if outcome.violation:  # Its mutants would mostly fail the same way, and hide other bugs.
            return {}
        cost = _cost(scenario, outcome.steps)
        self._transitions.update(sorted({transition for transition, _ in outcome.situations}))
        for situation, moment in outcome.situations.items():
            if cost <= _SMALL or situation[0] not in self._latest:
                self._latest[situation[0]] = _Lead(scenario, moment, cost)
            lead = self._by_situation.get(situation)
            if lead is None:
                self._by_situation[situation] = lead = _Lead(scenario, moment, cost)
                self._by_transition.setdefault(situation[0], []).append(lead)
                continue
            lead.visits += 1
            # A little slack lets a lead drift, so that its mutants are not the same for ever.
            if cost <= lead.cost + 2:
                lead.scenario, lead.moment, lead.cost = scenario, moment, min(cost, lead.cost)
        return outcome.situations

    def keepsakes(self) -> Iterator[Scenario]:
        """What a later search should start from, the rarest first."""
        leads = sorted(self._by_situation.values(), key=lambda lead: lead.visits)
        yield from {id(lead.scenario): lead.scenario for lead in leads}.values()
