"""A scenario that is being edited, with the moment at which its run was fragile.

A random change to a scenario mostly destroys what made it interesting. So a mutation aims: it puts
an abort, an arrival or a reset at the step where something rare happened, and prefers the request
that it happened to. This class holds that aim, for the general mutations and for a feature's own.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from attrs import evolve

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import actions_of, step_of
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario

_ODDS_OF_THE_FOCUS = 0.5
_AROUND_THE_MOMENT = (0, 1, 1, 2, -1)


class Limits(Protocol):
    """What a mutation may ask about the engine under test."""

    @property
    def profile(self) -> Profile: ...
    def has(self, feature: Feature) -> bool: ...
    def fit(self, config: Config) -> Config: ...
    def largest_request(self, config: Config) -> int: ...


class Moment(NamedTuple):
    """Where a run was fragile."""

    step: int
    request_id: str
    tokens: int
    """What the busiest rank ran in that step."""
    blocks: int
    """What its rows needed of the pool."""


class Mutant:
    def __init__(
        self, engine: Limits, choices: Choices, scenario: Scenario, moment: Moment
    ) -> None:
        self.engine = engine
        self.choices = choices
        self.moment = moment
        self.config = scenario.config
        self.requests = list(scenario.requests)
        self.actions = {kind: list(entries) for kind, entries in actions_of(scenario).items()}
        """The entries of each kind of action, by the name of its field in a scenario."""
        self.delays, self.failures = [*scenario.transfer_delays], {*scenario.transfer_failures}
        ids = [request.id for request in self.requests]
        self.focus = ids.index(moment.request_id) if moment.request_id in ids else 0
        """The place in `requests` of the one that the moment happened to."""

    def scenario(self) -> Scenario:
        actions: dict[str, Any] = {
            kind: sorted(dict.fromkeys(entries), key=step_of)
            for kind, entries in self.actions.items()
        }
        actions |= {"transfer_delays": self.delays, "transfer_failures": sorted(self.failures)}
        return Scenario(self.config, self.requests, **actions)

    def configure(self, **changes: Any) -> None:
        self.config = self.engine.fit(evolve(self.config, **changes))

    def edit(self, place: int, **changes: Any) -> None:
        self.requests[place] = evolve(self.requests[place], **changes)

    def keep_actions_until(self, last: int) -> None:
        """Drop the actions, of any kind, that come after this step."""
        for entries in self.actions.values():
            entries[:] = [entry for entry in entries if step_of(entry) <= last]

    def someone(self) -> int:
        """The place of a request, which is often the focus."""
        if self.choices.chance(_ODDS_OF_THE_FOCUS):
            return self.focus
        return self.choices.below(len(self.requests))

    def about_now(self) -> int:
        """The step of the moment, or one close to it."""
        return max(0, self.moment.step + self.choices.pick(_AROUND_THE_MOMENT))


Mutation = Callable[[Mutant], None]

USUAL_WEIGHT = 3
"""Of a mutation among the others. A rarer one has less, and one that pays more often has more."""
