"""The guided search: fresh scenarios, and mutants of those that reached a rare situation.

It works like a coverage-guided fuzzer, with `run.coverage`'s situations in place of branches. For
each situation it keeps the cheapest scenario that reaches it, as a *parent*. About half the time it
draws a fresh scenario. Otherwise it picks a rare transition, picks a parent that has it, and
mutates that parent at the step of the transition. There are finitely many situations, so its memory
is bounded.

Work is measured in steps and not in seconds, so that a seed gives the same scenarios on any
machine.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from attrs import define

from stepcheck.engines.target import Target
from stepcheck.generators.follow_ups import ambush, read_back
from stepcheck.generators.mutate import mutate
from stepcheck.generators.scenario import generate, regenerate
from stepcheck.run.coverage import Situation
from stepcheck.run.transitions import LEAVING_BLOCKS, Transition
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.load import Load
from stepcheck.scenarios.mutant import Moment
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.job import Job
from stepcheck_spec.scenario import Scenario

_SHARE_OF_NEGLECTED_RULES = 24
"""Beside the shares of the loads. It goes to the shapes that strain a seldom exercised rule."""
_SHARES: Mapping[Load | None, int] = {
    **{load: load.share for load in (*loads.SMALL, *loads.LARGE)},
    None: _SHARE_OF_NEGLECTED_RULES,
}
_NEGLECTED_BELOW = 0.08
"""A rule is neglected while a smaller share of all scenarios has exercised it."""

_STEPS_TO_START, _STEPS_PER_REQUEST = 10, 4
"""What building an engine, and taking a request, cost in steps."""
_CHEAP = 100
_MOST_TOKENS_IN_A_PARENT = 20_000
_SLACK = 2
"""A parent gives way to a scenario that costs so much more, or its mutants would never change."""

_HEAD_START = 15
"""Of the small loads, in steps for each share, so that a short run is not spent on the large."""
_FRESH_AT_FIRST = 60
_ODDS_OF_A_FRESH_ONE = 0.45
_ODDS_OF_REDRAWING = 0.3
"""How often a parent only lends its switches and options to new requests."""
_ODDS_OF_THE_LATEST = 0.3
"""How often the parent is the latest cheap scenario with the transition, and not the cheapest."""
_TRANSITIONS_COMPARED, _PARENTS_COMPARED = 4, 3
"""The sizes of the two tournaments. Larger ones favour the rarest more."""
_MOST_REQUESTS_TO_FOLLOW_UP = 12


class _FollowUp(NamedTuple):
    make: Callable[[Target, Choices, Scenario, Moment], Scenario]
    share: float
    """Of all scenarios, the most that may go to following up this transition."""
    needs_a_prefix_cache: bool = False


_FOLLOW_UPS: Mapping[int, _FollowUp] = {
    **dict.fromkeys(LEAVING_BLOCKS, _FollowUp(read_back, share=0.02, needs_a_prefix_cache=True)),
    Transition.PARTIAL_CHUNK: _FollowUp(ambush, share=0.015),
    Transition.PARTIAL_CHUNK_AHEAD_OF_OTHERS: _FollowUp(ambush, share=0.05),
}


@define
class _Parent:
    """The cheapest scenario known to reach a situation, and where it does."""

    scenario: Scenario
    moment: Moment
    cost: int
    visits: int = 1
    """How many scenarios have reached the situation or been spent on it."""


class GuidedSearch:
    def __init__(self, job: Job, choices: Choices, strains: Mapping[str, Sequence[Shape]]) -> None:
        self._job = job
        self._choices = choices
        self._strains = strains
        self._played = 0
        self._parents: dict[Situation, _Parent] = {}
        self._parents_by_transition: dict[int, list[_Parent]] = {}
        self._latest_by_transition: dict[int, _Parent] = {}
        self._scenarios_with: Counter[int] = Counter()
        """For each transition, how many scenarios have had it."""
        self._chances_to_follow_up: Counter[int] = Counter()
        self._spent = Counter[Load | str | None](
            {load: _HEAD_START * load.share for load in loads.LARGE}
        )
        """The work that has gone to fresh scenarios, for each load and each neglected rule."""

    def explore(self) -> None:
        """Play one more scenario, and perhaps follow it up."""
        target, choices = self._job.target, self._choices
        warming_up = self._played < _FRESH_AT_FIRST or not self._parents
        if warming_up or choices.chance(_ODDS_OF_A_FRESH_ONE):
            self._play_a_fresh_one()
            return
        parent = self._choose_a_parent()
        parent.visits += 1
        if choices.chance(_ODDS_OF_REDRAWING):
            self.play(regenerate(target, choices, parent.scenario))
        else:
            self.play(mutate(target, choices, parent.scenario, parent.moment))

    def play(self, scenario: Scenario) -> None:
        """Play it, then follow up the transitions that call for it, the rarer ones more surely."""
        situations = self._learn_from(scenario)
        if len(scenario.requests) > _MOST_REQUESTS_TO_FOLLOW_UP:
            return
        moments = {each: at for (each, _), at in situations.items() if each in _FOLLOW_UPS}
        for transition, moment in moments.items():
            follow_up = _FOLLOW_UPS[transition]
            if follow_up.needs_a_prefix_cache and not scenario.config.prefix_cache:
                continue
            self._chances_to_follow_up[transition] += 1
            affordable = follow_up.share * self._played
            if self._choices.chance(affordable / self._chances_to_follow_up[transition]):
                self._learn_from(follow_up.make(self._job.target, self._choices, scenario, moment))

    def corpus(self) -> Iterator[Scenario]:
        """What a later search should start from, the rarest first."""
        parents = sorted(self._parents.values(), key=lambda parent: parent.visits)
        yield from {id(parent.scenario): parent.scenario for parent in parents}.values()

    def _play_a_fresh_one(self) -> None:
        """The load that is furthest behind its share of the work goes next."""
        load = min(_SHARES, key=lambda each: self._spent[each] / _SHARES[each])
        rule = None if load else self._most_neglected_rule()
        shape = self._choices.pick(self._strains[rule]) if rule else Shape(load=load)
        scenario = generate(self._job.target, self._choices, shape)
        steps_before = self._job.totals.steps
        self.play(scenario)
        work = _STEPS_TO_START + _cost(scenario, self._job.totals.steps - steps_before)
        self._spent[load] += work
        if rule:
            self._spent[rule] += work

    def _most_neglected_rule(self) -> str | None:
        totals = self._job.totals
        enough = _NEGLECTED_BELOW * totals.scenarios
        neglected = [rule for rule in self._strains if totals.exercised[rule] < enough]
        return min(neglected, key=self._spent.__getitem__, default=None)

    def _choose_a_parent(self) -> _Parent:
        """Two tournaments: for a rare transition, then for a rare and cheap situation with it."""
        choices, seen = self._choices, list(self._scenarios_with)
        transitions = (choices.pick(seen) for _ in range(_TRANSITIONS_COMPARED))
        transition = min(transitions, key=self._scenarios_with.__getitem__)
        if choices.chance(_ODDS_OF_THE_LATEST):
            return self._latest_by_transition[transition]
        parents = self._parents_by_transition[transition]
        rivals = (choices.pick(parents) for _ in range(_PARENTS_COMPARED))
        return min(rivals, key=lambda parent: parent.visits * parent.cost)

    def _learn_from(self, scenario: Scenario) -> Mapping[Situation, Moment]:
        """Play it, and make it the parent of each situation that it reaches most cheaply."""
        self._played += 1
        outcome = self._job.play(scenario).outcome
        if outcome.violation:  # Its mutants would mostly fail the same way, and hide other bugs.
            return {}
        if sum(len(each.prompt) for each in scenario.requests) > _MOST_TOKENS_IN_A_PARENT:
            return {}
        cost = _cost(scenario, outcome.steps)
        last_moments: dict[int, Moment] = {}
        for situation, moment in outcome.situations.items():
            last_moments[situation[0]] = moment
            self._offer(situation, scenario, moment, cost)
        for transition, moment in sorted(last_moments.items()):
            self._scenarios_with[transition] += 1
            if cost <= _CHEAP or transition not in self._latest_by_transition:
                self._latest_by_transition[transition] = _Parent(scenario, moment, cost)
        return outcome.situations

    def _offer(self, situation: Situation, scenario: Scenario, moment: Moment, cost: int) -> None:
        if (parent := self._parents.get(situation)) is None:
            transition, _ = situation
            parent = self._parents[situation] = _Parent(scenario, moment, cost)
            self._parents_by_transition.setdefault(transition, []).append(parent)
            return
        parent.visits += 1
        if cost <= parent.cost + _SLACK:
            parent.scenario, parent.moment, parent.cost = scenario, moment, min(cost, parent.cost)


def _cost(scenario: Scenario, steps: int) -> int:
    return steps * scenario.config.ranks + _STEPS_PER_REQUEST * len(scenario.requests)
