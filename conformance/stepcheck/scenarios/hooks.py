"""What the suite needs to know of a feature: how to draw, mutate, simplify, play and describe it.

Each feature has a subclass of `Support` in `stepcheck.features`. The generators, the client and the
stories call these hooks on every feature, and name none. Every hook has a default that does
nothing, because a feature's fields already get it a long way: they are saved, sent, recorded,
switched off, lowered and retimed with no code here. docs/how-to/add-a-feature.md works through an
example.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

from attrs import define, field

from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.load import Stage
from stepcheck.scenarios.mutant import Mutation
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.events import Action, Event, Notice
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Batch, Config, Feature, Request, Row, Step
from stepcheck_spec.scenario import Scenario, ScriptedRequest

Fields: TypeAlias = dict[str, Any]
"""Values for some of a record's fields, by name."""


@define
class Sketch:
    """A request whose lengths and arrival are settled. Each feature adds its own `fields`."""

    index: int
    """How many requests come before it."""
    arrives: int
    prompt: tuple[int, ...]
    max_tokens: int
    kin: ScriptedRequest | None
    """The earlier request whose prompt its own resembles, if there is one."""
    fields: Fields = field(factory=dict)


DrawRequest: TypeAlias = Callable[[Sketch], Fields]


class Call(NamedTuple):
    """An action that the client is about to take."""

    action: type[Action]
    arguments: tuple[object, ...] = ()


class Support:
    """One instance serves every scenario, so it keeps no state."""

    # Drawing. These are called only for a scenario that uses the feature.

    strains: ClassVar[Mapping[str, Sequence[Shape]]] = {}
    """For each rule that the feature adds, the shapes in which that rule is hard to keep."""

    suspends_promises: ClassVar[bool] = False
    """Then it is used seldom on an engine that makes any, and otherwise nearly always."""

    specialised: ClassVar[bool] = False
    """Most deployments lack it, so half of the guided search does too: see `search.lanes`."""

    def is_the_point_of(self, profile: Profile) -> bool:
        """Whether the engine is there to be checked with this feature."""
        return self.suspends_promises and not profile.promises

    def odds(self, density: float) -> float:
        """How often to use the feature, in a scenario that uses about this share of them all."""
        return density

    def draw_config(self, choices: Choices) -> Fields:
        """Its fields of the config, before the engine's `fit`."""
        return {}

    def draw_beside_limits(self, choices: Choices, config: Config) -> Config:
        """The same for what depends on the limits, or changes them."""
        return config

    def request_drawer(self, stage: Stage) -> DrawRequest | None:
        """What gives each request its fields.

        A habit that is drawn out here, such as how many requests abort, holds for the whole
        scenario. That makes scenarios differ from each other more than drawing afresh would.
        """
        return None

    def draw_actions(self, stage: Stage, requests: Sequence[ScriptedRequest]) -> Fields:
        """Its fields of the scenario. There is at least one request."""
        return {}

    # Changing a scenario.

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        """Edits that bring the feature to bear on a moment, each with its weight."""
        return ()

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        """Plainer scenarios to try, beyond those that follow from the feature's fields."""
        return iter(())

    def mend_config(self, config: Config, declared: Collection[str]) -> Config:
        """Take out what makes no sense, now that other edits have been made. Called for all."""
        return config

    def mend(self, scenario: Scenario, oversize: bool) -> Scenario:
        """The same for a scenario with a fitted config. Without `oversize`, all must fit."""
        return scenario

    # Playing and describing. These are called for every run.

    def play(self, scenario: Scenario, ledger: Ledger) -> Iterator[Sequence[Call]]:
        """The calls to make before each step, from step 0 until none is left to make."""
        return iter(())

    def afterwards(self, scenario: Scenario) -> Iterator[Scenario | Call]:
        """Once the script is over: more scripts to play, and calls to make on the idle engine."""
        return iter(())

    def last_request(self, request: Request, scenario: Scenario) -> Request:
        """Make a rank's last request need all of what the feature adds too, so as to show leaks."""
        return request

    def turns(self, event: Event, ledger: Ledger) -> Iterable[tuple[str, str]]:
        """What has just happened to which request, in a word. The search seeks new sequences."""
        return ()

    def acts_like(self, scenario: Scenario) -> Sequence[Feature]:
        """Other features whose effect it has here, so that a known defect of theirs may show."""
        return ()

    def describe_request(self, request: Request, config: Config) -> str | None:
        """A few words for a request's arrival, such as `priority 2`."""
        return None

    def describe_row(self, row: Row) -> str | None:
        """A few words for its addresses."""
        return None

    def describe_batch(self, batch: Batch) -> str | None:
        """A sentence for what it does before its rows."""
        return None

    def describe_notice(self, notice: Notice) -> str | None:
        """A sentence for one of its own notices, unless that is not worth telling."""
        return None

    def describe_action(self, action: Action) -> str | None:
        """A sentence for one of its own actions, such as `the cache was reset`."""
        return None

    def describe_step(self, step: Step, config: Config) -> str | None:
        """A sentence for what its fields of a step say."""
        return None
