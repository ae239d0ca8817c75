"""Where every search plays its scenarios. Each scenario meets every rule."""

import math
import time

from attrs import define, evolve

from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.explain.failure import draw
from stepcheck.failures.findings import Cause, Finding, Sample, Tally
from stepcheck.failures.known import covers
from stepcheck.failures.traits import traits_of
from stepcheck.generators.shrink import Shrinker
from stepcheck.run.client import Script
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.runner import Outcome
from stepcheck.run.sandbox import Sandbox
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_SHRINK_SCENARIOS = 4000
_SHRINK_SECONDS = 20
_COST_OF_A_HANG = 100


class Spent(BaseException):
    """A search has used its allowance. It is no Exception, so that Hypothesis lets it through."""


@define
class Allowance:
    """A number of scenarios, which makes a run repeatable, or a deadline, or both."""

    scenarios: float = math.inf
    deadline: float = math.inf

    def spend(self) -> None:
        if self.scenarios <= 0 or time.time() >= self.deadline:
            raise Spent
        self.scenarios -= 1


class Listener:
    """Hears of a search as it goes."""

    def played(self) -> None:
        """One more scenario has been counted."""

    def found(self, finding: Finding) -> None:
        """A new failure is the smallest of its cause so far."""


class Lab:
    """One engine in its sandbox, and the tally of the search at hand."""

    def __init__(self, target: Target, sandbox: Sandbox, *listeners: Listener) -> None:
        self.target = target
        self.tally = Tally()
        self.allowance = Allowance()
        self.excuses: list[Known] = []
        """The known failures whose own scenarios still fail."""
        self.accepting = False
        """The failures are about to become known, so play what a run that knows them would."""
        self._sandbox = sandbox
        self._listeners = listeners
        self._hangs: set[Cause | None] = set()
        """How the hangs were charged that have been waited out in full."""

    def smoke_test(self) -> None:
        """Raise one set-up error for an adapter that cannot even be built."""
        config = self.target.fit(Config(16, 2, 4, 8, 16))
        scenario = self.target.adapt(Scenario(config, [ScriptedRequest("a", (7, 8, 9), 2)]), False)
        violation = self._run(scenario).violation
        if violation and violation.message.startswith("__init__()"):
            raise AdapterError(f"{violation.message}\n{violation.traceback}".rstrip())

    def play(self, scenario: Scenario, excusable: bool = True) -> Outcome:
        """Play a scenario, count it, and keep it if it fails in a way that is not known."""
        self.allowance.spend()
        outcome = self._blame(scenario, self._run(scenario))
        self._record(scenario, outcome, excusable)
        return outcome

    def _record(self, scenario: Scenario, outcome: Outcome, excusable: bool = True) -> None:
        self.tally.count(scenario, self.target.largest_request(scenario.config), outcome)
        finding = self._new_failure(scenario, outcome, excusable)
        if finding and self.tally.keep(finding):
            for listener in self._listeners:
                listener.found(finding)
        if self.accepting and not outcome.violation and self.tally.wants(scenario, outcome):
            traits = traits_of(self.target, scenario, outcome)
            self.tally.samples.append(Sample(scenario, traits, outcome.exercised))
        for listener in self._listeners:
            listener.played()

    def assert_holds(self, rule: str, scenario: Scenario) -> None:
        """A search raises for its own rule only. Other failures are kept for the verdicts."""
        finding = self._new_failure(scenario, self.play(scenario))
        assert not finding or finding.violation.rule != rule or self.accepting, finding

    def _new_failure(
        self, scenario: Scenario, outcome: Outcome, excusable: bool = True
    ) -> Finding | None:
        if (violation := outcome.violation) is None:
            return None
        traits = traits_of(self.target, scenario, outcome)
        if excusable and any(covers(each, scenario, violation, traits) for each in self.excuses):
            return None
        return Finding(scenario, violation, traits)

    def shrink(self, finding: Finding) -> Finding:
        """The smallest scenario with the same cause that is still not known, and its story."""
        cause = Cause.of(finding.violation)
        shadow_only = not is_mismatch(finding.violation)
        self.allowance = Allowance(_SHRINK_SCENARIOS, time.time() + _SHRINK_SECONDS)

        def fails(scenario: Scenario) -> bool:
            self.allowance.spend()
            outcome = self._sandbox.play(scenario, short_timeout=True, shadow_only=shadow_only)
            return self._charge(scenario, outcome) == cause

        shrinker = Shrinker(self.target, finding.scenario, fails)
        try:
            smallest = shrinker.shrink()
        except Spent:
            smallest = shrinker.best
        for scenario in dict.fromkeys((smallest, finding.scenario)):
            if (told := self.explain(scenario)) and Cause.of(told.violation) == cause:
                return self._without_bystanders(told)
        caveat = (
            "It did not happen again in a new process: the engine is not deterministic, "
            "or keeps state from one instance to the next."
        )
        return evolve(
            finding, story=f"{story.tell(finding.violation, finding.scenario.config, ())}\n{caveat}"
        )

    def _without_bystanders(self, finding: Finding) -> Finding:
        """If it is the last request that fails, the scenario's own may have no part in that."""
        violation, own = finding.violation, {each.id for each in finding.scenario.requests}
        if not violation.requests or own.intersection(violation.requests):
            return finding
        alone = self._last_requests_alone(finding.scenario)
        if len(alone.requests) > len(own) or violation.clause == "hangs":
            return finding
        if self._charge(alone, self._sandbox.play(alone, short_timeout=True)) != Cause.of(
            violation
        ):
            return finding
        return self.explain(alone) or finding

    def _last_requests_alone(self, scenario: Scenario) -> Scenario:
        last = Script(scenario).last_requests(self.target.largest_request(scenario.config))
        requests = [ScriptedRequest(each.id, each.prompt, 1, rank=each.rank) for each in last]
        return Scenario(scenario.config, requests)

    def explain(self, scenario: Scenario) -> Finding | None:
        """Play a scenario as `stepcheck replay` would: in a new process, with the full timeout."""
        self._sandbox.close()
        outcome, events = self._sandbox.trace(scenario)
        if outcome.violation is None:
            return None
        traits = traits_of(self.target, scenario, outcome)
        told = story.tell(outcome.violation, scenario.config, events)
        timeline = draw(scenario, self.target.profile, events, outcome.violation)
        return Finding(scenario, outcome.violation, traits, told, timeline)

    def _run(self, scenario: Scenario) -> Outcome:
        """Wait out only the first hang of each cause. Otherwise one bug would cost hours."""
        short_timeout = bool(self._hangs)
        outcome = self._sandbox.play(scenario, short_timeout)
        if not outcome.hung:
            return outcome
        self.allowance.scenarios -= _COST_OF_A_HANG
        if short_timeout and self._charge(scenario, outcome) not in self._hangs:
            outcome = self._sandbox.play(scenario)
        if outcome.hung:
            self._hangs.add(self._charge(scenario, outcome))
        return outcome

    def _charge(self, scenario: Scenario, outcome: Outcome) -> Cause | None:
        finding = self._new_failure(scenario, outcome)
        return Cause.of(finding.violation) if finding else None

    def _blame(self, scenario: Scenario, outcome: Outcome) -> Outcome:
        """An unserved last request is no leak if a fresh engine cannot serve it either.

        That request alone is then the failure, under the rule that it breaks there.
        """
        if not outcome.violation or outcome.violation.clause != "last-request":
            return outcome
        alone = self._last_requests_alone(scenario)
        fresh = self._run(alone)
        if not fresh.violation or fresh.violation.rule == outcome.violation.rule:
            return outcome
        self._record(alone, fresh)
        if is_mismatch(fresh.violation):
            return outcome  # It was served.
        return evolve(
            outcome, violation=None, exercised=outcome.exercised - {outcome.violation.rule}
        )
