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
from collections.abc import Hashable, Iterator, Mapping

from attrs import define, evolve

from stepcheck.generators.follow_ups import preemptions, read_back
from stepcheck.generators.mutate import mutate
from stepcheck.generators.scenario import generate, regenerate
from stepcheck.run.coverage import Situation
from stepcheck.run.transitions import IN_MID_PROMPT, IN_MID_RUN, LEAVING_BLOCKS
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.load import Load
from stepcheck.scenarios.mutant import Moment
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.focus import Focus
from stepcheck.search.job import Job
from stepcheck.search.triples import Triples
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

_SHARE_OF_THE_RULES = 60
"""Beside the shares of the loads. It goes to the shapes that strain each rule."""
_LARGE_WHEN_PLAIN, _LARGE_WHEN_SPECIALISED = 1.5, 0.3
"""What size alone brings about is cheaper to reach in the plain lane, so that takes it over."""
_NEGLECTED_BELOW, _SHARES_IF_NEGLECTED = 0.08, 3
"""A rule is neglected while a smaller share of all scenarios has exercised it."""
_ODDS_OF_A_BARE_SHAPE = 0.5
"""With only the features that it names. Any other costs time, and may excuse the engine."""

STEPS_TO_START, _STEPS_PER_REQUEST = 10, 4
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
_SHARE_TO_READ_BACK, _SHARE_TO_PREEMPT = 0.02, 0.007
"""Of all scenarios, the most that are followed up in each way, for each transition."""
_ODDS_OF_A_RARE_TRIPLE = 0.4
"""How often a fresh scenario is made to combine three things that have seldom met."""


@define
class _Parent:
    """The cheapest scenario known to reach a situation, and where it does."""

    scenario: Scenario
    moment: Moment
    cost: int
    visits: int = 1
    """How many scenarios have reached the situation or been spent on it."""


class GuidedSearch:
    def __init__(self, job: Job, choices: Choices, focus: Focus) -> None:
        self._job = job
        self._choices = choices
        self._focus = focus
        self._strains = focus.strains(job.target.profile)
        self._triples = Triples(job.target.profile, focus.without)
        self._shares = _shares(focus)
        self._played = 0
        self._parents: dict[Situation, _Parent] = {}
        self._parents_by_transition: dict[int, list[_Parent]] = {}
        self._latest_by_transition: dict[int, _Parent] = {}
        self._scenarios_with: Counter[int] = Counter()
        """For each transition, how many scenarios have had it."""
        self._chances_to_follow_up: Counter[Hashable] = Counter()
        self._spent = Counter[Load | str | None](
            {load: round(_HEAD_START * self._shares[load]) for load in loads.LARGE}
        )
        """The work that has gone to fresh scenarios, for each load and each rule."""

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
        for transition, moment in self._play_and_read_back(scenario).items():
            if transition in IN_MID_RUN and self._affords(
                ("preempt", transition), _SHARE_TO_PREEMPT
            ):
                target, mid_prompt = self._job.target, transition in IN_MID_PROMPT
                for each in preemptions(target, self._choices, scenario, moment, mid_prompt):
                    self._play_and_read_back(each)

    def _play_and_read_back(self, scenario: Scenario) -> dict[int, Moment]:
        """Returns the transitions that are worth following up."""
        situations = self._learn_from(scenario)
        if len(scenario.requests) > _MOST_REQUESTS_TO_FOLLOW_UP:
            return {}
        moments = {transition: at for (transition, _), at in situations.items()}
        for transition, moment in moments.items() if scenario.config.prefix_cache else ():
            if transition in LEAVING_BLOCKS and self._affords(transition, _SHARE_TO_READ_BACK):
                self._learn_from(read_back(self._job.target, self._choices, scenario, moment))
        return moments

    def _affords(self, purpose: Hashable, share: float) -> bool:
        """Yes about so often that this share of all scenarios goes to the purpose."""
        self._chances_to_follow_up[purpose] += 1
        return self._choices.chance(share * self._played / self._chances_to_follow_up[purpose])

    def corpus(self) -> Iterator[Scenario]:
        """What a later search should start from, the rarest first."""
        parents = sorted(self._parents.values(), key=lambda parent: parent.visits)
        yield from {id(parent.scenario): parent.scenario for parent in parents}.values()

    def _play_a_fresh_one(self) -> None:
        """The load that is furthest behind its share of the work goes next."""
        load = min(self._shares, key=lambda each: self._spent[each] / self._shares[each])
        rule = None if load else self._rule_that_is_due()
        scenario = generate(self._job.target, self._choices, self._shape(load, rule))
        steps_before = self._job.totals.steps
        self.play(scenario)
        work = STEPS_TO_START + _cost(scenario, self._job.totals.steps - steps_before)
        self._spent[load] += work
        if rule:
            self._spent[rule] += work

    def _shape(self, load: Load | None, rule: str | None) -> Shape:
        choices = self._choices
        if not rule and self._focus.rules and self._strains:
            rule = choices.pick(list(self._strains))
        if rule:
            shape = choices.pick(self._strains[rule])
            is_bare = choices.chance(_ODDS_OF_A_BARE_SHAPE)
            return evolve(shape, off=set(Feature) - shape.on) if is_bare else shape
        shape = Shape(load=load)
        if load in loads.SMALL and choices.chance(_ODDS_OF_A_RARE_TRIPLE):
            shape = self._triples.with_a_rare_one(shape, choices)
        if self._focus.lacks_one(shape):
            shape = evolve(shape, on=shape.on | {choices.pick(self._focus.one_of)})
        return self._focus.aim(shape)

    def _rule_that_is_due(self) -> str | None:
        totals = self._job.totals

        def spent_per_share(rule: str) -> float:
            is_neglected = totals.exercised[rule] < _NEGLECTED_BELOW * totals.scenarios
            return self._spent[rule] / (_SHARES_IF_NEGLECTED if is_neglected else 1)

        return min(self._strains, key=spent_per_share, default=None)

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
        self._triples.count(scenario)
        is_huge = sum(len(each.prompt) for each in scenario.requests) > _MOST_TOKENS_IN_A_PARENT
        if is_huge or scenario.soak or not self._focus.covers(scenario):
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


def _shares(focus: Focus) -> dict[Load | None, float]:
    """Of the work on fresh scenarios. None stands for the rules' shapes."""
    large = _LARGE_WHEN_PLAIN if focus.without else _LARGE_WHEN_SPECIALISED if focus.one_of else 1
    return {
        **{load: load.share for load in loads.SMALL},
        **{load: load.share * large for load in loads.LARGE},
        None: _SHARE_OF_THE_RULES,
    }


def _cost(scenario: Scenario, steps: int) -> int:
    return steps * scenario.config.ranks + _STEPS_PER_REQUEST * len(scenario.requests)
