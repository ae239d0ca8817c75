"""The engine under test, and which scenarios it can take.

The search must never ask an engine for what it has not declared, or what its start-up would refuse:
a failure under such a scenario would be a false alarm. So every scenario passes through a `Target`,
which strips the undeclared features, applies the adapter's `fit`, and cuts requests to what fits.
It also keeps the adapter's own faults apart from the engine's, by raising `AdapterError` for them.
"""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from attrs import evolve, frozen

from stepcheck.engines.project_rules import held_to, listed_rules
from stepcheck.engines.registry import find_engine
from stepcheck.scenarios.differences import config_changes
from stepcheck.scenarios.edits import features_in
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, adapter_fault, unknown
from stepcheck_spec.fields import switches
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature, Scalar
from stepcheck_spec.rules.catalogue import CORE, POLICY, RULES
from stepcheck_spec.rules.own import own_rules
from stepcheck_spec.scenario import Scenario, ScriptedRequest

T = TypeVar("T")

MAX_PATIENCE = 10_000


@frozen
class Target:
    """An engine class whose profile makes sense, under the name that the user gave it."""

    name: str
    engine: type[Engine]

    def __attrs_post_init__(self) -> None:
        if problem := next(profile_problems(self.engine.profile), None):
            raise AdapterError(f"the profile of {self.name}: {problem}")

    @classmethod
    def named(cls, name: str, start: Path, python: str | None = None) -> "Target":
        """The engine of that name, held to the rules of the project around `start` too."""
        rules = listed_rules(start)
        return cls(name, held_to(find_engine(name, start, python), rules))

    @property
    def profile(self) -> Profile:
        return self.engine.profile

    def has(self, feature: str) -> bool:
        return feature in self.engine.profile.features

    def locate(self, path: Path) -> Path:
        return locate(self.engine, path)

    def fit(self, config: Config) -> Config:
        """The nearest config that the engine accepts, without what it does not declare."""
        changes = {
            field: off
            for field, feature, off in switches(Config)
            if getattr(config, field) != off and not self.has(feature)
        }
        declared = self.profile.options
        if not config.options.keys() <= declared.keys():
            changes["options"] = {
                key: config.options[key] for key in config.options if key in declared
            }
        wanted = evolve(config, **changes) if changes else config
        fitted = self._ask("fit", wanted, Config)
        if fitted != wanted and (again := self._ask("fit", fitted, Config)) != fitted:
            raise AdapterError(f"fit() is not idempotent: a second call {_changes(fitted, again)}")
        return fitted

    def largest_request(self, config: Config) -> int:
        return self._ask("largest_request", config, int)

    def adapt(self, scenario: Scenario, oversize: bool = True) -> Scenario:
        """The nearest scenario that the engine can take, if it has the features of its requests."""
        config = self.fit(scenario.config)
        largest = self.largest_request(config)
        requests = [
            request
            if request.rank < config.ranks
            else evolve(request, rank=request.rank % config.ranks)
            for request in scenario.requests
        ]
        if not (oversize and self.has(Feature.OVERSIZE)):
            requests = [_cut(request, largest) for request in requests if largest > 1]
        return evolve(scenario, config=config, requests=requests)

    def has_oversize(self, scenario: Scenario) -> bool:
        """Whether some request of a scenario with a fitted config does not fit."""
        largest = self.largest_request(scenario.config)
        return any(len(each.prompt) + each.max_tokens > largest for each in scenario.requests)

    def features_of(self, scenario: Scenario) -> set[str]:
        """The features that a scenario uses."""
        used = features_in(scenario)
        if self.has_oversize(evolve(scenario, config=self.fit(scenario.config))):
            used.add(Feature.OVERSIZE)
        return used

    def lacks(self, scenario: Scenario) -> list[str]:
        """What a scenario uses that the engine neither declares nor turns on by itself in `fit`."""
        forced = features_in(self.fit(scenario.config))
        return sorted(self.features_of(scenario) - self.profile.features - forced)

    def objection(self, scenario: Scenario) -> str | None:
        """Why the engine cannot take a scenario as it is."""
        config = scenario.config
        fitted = self.fit(config)
        for option in config.options.keys() - self.profile.options.keys() - fitted.options.keys():
            return unknown("option", option, self.profile.options)
        lacking = self.lacks(scenario)
        if fitted != config and lacking in ([], [Feature.OVERSIZE]):
            return f"its fit() {_changes(config, fitted)}"
        if lacking == [Feature.OVERSIZE]:
            largest = self.largest_request(config)
            return (
                f"a request is over the {largest} tokens that fit, which needs the feature oversize"
            )
        return f"it does not declare {', '.join(lacking)}" if lacking else None

    def _ask(self, method: str, config: Config, kind: type[T]) -> T:
        try:
            answer = getattr(self.engine, method)(config)
        except AdapterError:
            raise
        except Exception as error:
            raise adapter_fault(f"{method}()", error) from error
        if not isinstance(answer, kind):
            raise AdapterError(f"{method}() returned {answer!r}, which is no {kind.__name__}")
        return answer


def locate(engine: type[Engine], path: Path) -> Path:
    """A relative path starts in the working directory, or else beside the adapter."""
    module = inspect.getmodule(engine)
    beside = Path(getattr(module, "__file__", None) or ".").parent / path
    return beside if beside.exists() and not path.exists() else path


def _cut(request: ScriptedRequest, largest: int) -> ScriptedRequest:
    if len(request.prompt) + request.max_tokens <= largest:
        return request
    prompt = request.prompt[: largest - 1]
    return evolve(request, prompt=prompt, max_tokens=min(request.max_tokens, largest - len(prompt)))


def _changes(before: Config, after: Config) -> str:
    return f"changes {', '.join(config_changes(before, after))}"


def profile_problems(profile: object) -> Iterator[str]:
    if not isinstance(profile, Profile):
        yield f"it is {profile!r}, which is no Profile"
        return
    own = [rule.id for rule in own_rules(profile)]
    for what, names, choices in (
        ("feature", profile.features, list(Feature)),
        ("policy rule", profile.promises, [rule.id for rule in POLICY]),
        ("core rule", profile.waivers, [rule.id for rule in CORE] + own),
        ("rule", [known.rule for known in profile.known], list(RULES)),
    ):
        yield from (unknown(what, name, choices) for name in sorted(names) if name not in choices)
    for rule, reason in profile.waivers.items():
        if not (isinstance(reason, str) and reason.strip()):
            yield f"the waiver of {rule} needs a reason"
    for option, values in profile.options.items():
        if not values or not all(isinstance(value, Scalar) for value in values):
            yield f"the option {option!r} needs one or more values, each a JSON scalar"
    if profile.patience < 1 or profile.timeout <= 0:
        yield "patience and timeout must be above 0"
    if profile.patience > MAX_PATIENCE:
        yield f"patience is at most {MAX_PATIENCE:,} steps, or no search could outlast it"
