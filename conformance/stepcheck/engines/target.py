"""The engine under test, and which scenarios it can take.

The search must never ask an engine for what it has not declared, or what its start-up would refuse:
a failure under such a scenario would be a false alarm. So every scenario passes through a `Target`,
which strips the undeclared features, applies the adapter's `fit`, and cuts requests to what fits.
It also keeps the adapter's own faults apart from the engine's, by raising `AdapterError` for them.
"""

import inspect
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from attrs import evolve, frozen

from stepcheck.engines.guard import asked, guarded
from stepcheck.engines.identity import Identity
from stepcheck.engines.profiles import misplaced_profile, profile_problems
from stepcheck.engines.project_rules import held_to, listed_rules
from stepcheck.engines.registry import find_engine
from stepcheck.engines.remote import python_engine
from stepcheck.engines.secrets import masked
from stepcheck.features.catalogue import SUPPORT, mended
from stepcheck.scenarios.differences import config_changes
from stepcheck.scenarios.edits import features_in, without
from stepcheck_adapters.origins import Origin, origins_of
from stepcheck_adapters.stdio.client import StdioEngine
from stepcheck_adapters.threads import fork_would_lose_threads
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError, unknown
from stepcheck_spec.features.catalogue import within_limits
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest


@frozen
class Target:
    """An engine class whose profile makes sense, under the name that the user gave it."""

    name: str
    engine: type[Engine]

    def __attrs_post_init__(self) -> None:
        engine = self.engine
        if problem := misplaced_profile(engine) or next(profile_problems(engine.profile), None):
            raise AdapterError(f"the profile of {self.name}: {problem}")

    @classmethod
    def named(
        cls, name: str, start: Path, python: str | None = None, projects: Sequence[Path] = ()
    ) -> "Target":
        """The engine of that name, for a sandbox.

        It is held to the rules of the projects around `start`, `projects` and its own file.
        """
        file = Identity(name, start).file
        rules = listed_rules(start, *projects, *([file.parent] if file else ()))
        engine = find_engine(name, start, python)
        if not issubclass(engine, StdioEngine) and fork_would_lose_threads():
            with suppress(AdapterError):  # Only this process may be able to import it.
                engine = python_engine(sys.executable, name, start, sys.path)
        return cls(masked(name), held_to(guarded(engine), rules))

    @property
    def origins(self) -> tuple[Origin, ...]:
        """The code that is being checked."""
        engine = self.engine
        return (
            engine.remote.hello.origins if issubclass(engine, StdioEngine) else origins_of(engine)
        )

    @property
    def profile(self) -> Profile:
        return self.engine.profile

    def has(self, feature: str) -> bool:
        return feature in self.engine.profile.features

    def locate(self, path: Path) -> Path:
        return locate(self.engine, path)

    def fit(self, config: Config) -> Config:
        """The nearest config that the engine accepts, without what it does not declare."""
        wanted, declared = config, self.profile.options
        if lacking := features_in(config) - self.profile.features:
            wanted = without(config, *lacking)
        for support in SUPPORT.values():
            wanted = support.mend_config(wanted, self.profile.features)
        if not config.options.keys() <= declared.keys():
            options = {key: value for key, value in config.options.items() if key in declared}
            wanted = evolve(wanted, options=options)
        fitted: Config = asked(self.engine, "fit", wanted)
        if fitted != wanted and (again := asked(self.engine, "fit", fitted)) != fitted:
            raise AdapterError(f"fit() is not idempotent: a second call {_changes(fitted, again)}")
        return fitted

    def largest_request(self, config: Config) -> int:
        return int(asked(self.engine, "largest_request", config))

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
        oversize = oversize and self.has(Feature.OVERSIZE)
        if not oversize:
            requests = [_cut(request, largest) for request in requests if largest > 1]
        return mended(evolve(scenario, config=config, requests=requests), oversize)

    def has_oversize(self, scenario: Scenario) -> bool:
        """Whether some request of a scenario with a fitted config does not fit."""
        config, largest = scenario.config, self.largest_request(scenario.config)
        return any(
            len(each.prompt) + each.max_tokens > largest or not within_limits(config, each)
            for each in scenario.requests
        )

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
                f"a request is over the {largest} tokens that fit, or over another limit, which "
                "needs the feature oversize"
            )
        return f"it does not declare {', '.join(lacking)}" if lacking else None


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
