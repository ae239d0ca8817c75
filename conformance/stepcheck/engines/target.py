"""The engine under test, and which scenarios it can take."""

import inspect
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from attrs import asdict, evolve, frozen

from stepcheck.engines.project_rules import held_to, listed_rules
from stepcheck.engines.registry import find_engine
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, adapter_fault, unknown
from stepcheck_spec.profile import Feature, Profile
from stepcheck_spec.records import Config, Scalar
from stepcheck_spec.rules.catalogue import CORE, POLICY, RULES
from stepcheck_spec.rules.own import Listed
from stepcheck_spec.scenario import Scenario, ScriptedRequest

T = TypeVar("T")

MAX_PATIENCE = 10_000

CONFIG_SWITCHES: dict[Feature, tuple[str, Any]] = {
    Feature.CHUNKED_PREFILL: ("chunked_prefill", False),
    Feature.PREFIX_CACHE: ("prefix_cache", False),
    Feature.PRIORITY: ("priority", False),
    Feature.OVERLAP: ("overlap", 0),
    Feature.DRAFTS: ("draft_tokens", 0),
    Feature.DATA_PARALLEL: ("ranks", 1),
}
"""The config field behind a feature, and its value when the feature is off."""

REQUEST_SWITCHES: dict[Feature, tuple[str, Any]] = {
    Feature.ABORT: ("aborts", None),
    Feature.STOP_TOKEN: ("stop_token", None),
    Feature.NAMESPACE: ("namespace", None),
    Feature.PRIORITY: ("priority", 0),
}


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
        return cls(name, find_engine(name, start, python)).held_to(rules)

    def held_to(self, rules: Sequence[Listed]) -> "Target":
        return evolve(self, engine=held_to(self.engine, rules))

    @property
    def profile(self) -> Profile:
        return self.engine.profile

    def has(self, feature: Feature) -> bool:
        return feature in self.engine.profile.features

    def locate(self, path: Path) -> Path:
        """A relative path starts in the working directory, or else beside the adapter."""
        module = inspect.getmodule(self.engine)
        beside = Path(getattr(module, "__file__", None) or ".").parent / path
        return beside if beside.exists() and not path.exists() else path

    def fit(self, config: Config) -> Config:
        """The nearest config that the engine accepts, without what it does not declare."""
        changes = {
            field: off
            for feature, (field, off) in CONFIG_SWITCHES.items()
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
        return Scenario(config, requests, scenario.cache_resets, scenario.note)

    def features_of(self, scenario: Scenario) -> set[Feature]:
        """The features that a scenario uses."""
        config, requests = scenario.config, scenario.requests
        used = {
            feature
            for feature, (field, off) in CONFIG_SWITCHES.items()
            if getattr(config, field) != off
        }
        for feature, (field, off) in REQUEST_SWITCHES.items():
            if any(getattr(request, field) != off for request in requests):
                used.add(feature)
        if scenario.cache_resets:
            used.add(Feature.CACHE_RESET)
        largest = self.largest_request(self.fit(config))
        if any(len(request.prompt) + request.max_tokens > largest for request in requests):
            used.add(Feature.OVERSIZE)
        return used

    def lacks(self, scenario: Scenario) -> list[Feature]:
        """What a scenario uses that the engine neither declares nor turns on by itself in `fit`."""
        fitted = self.fit(scenario.config)
        forced = self.features_of(Scenario(fitted, ()))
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


def _cut(request: ScriptedRequest, largest: int) -> ScriptedRequest:
    if len(request.prompt) + request.max_tokens <= largest:
        return request
    prompt = request.prompt[: largest - 1]
    return evolve(request, prompt=prompt, max_tokens=min(request.max_tokens, largest - len(prompt)))


def _changes(before: Config, after: Config) -> str:
    old, new = asdict(before), asdict(after)
    moved = [f"{name} from {old[name]} to {new[name]}" for name in old if old[name] != new[name]]
    return "changes " + ", ".join(moved)


def profile_problems(profile: object) -> Iterator[str]:
    if not isinstance(profile, Profile):
        yield f"it is {profile!r}, which is no Profile"
        return
    for what, names, choices in (
        ("feature", profile.features, list(Feature)),
        ("policy rule", profile.promises, [rule.id for rule in POLICY]),
        ("core rule", profile.waivers, [rule.id for rule in CORE]),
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
