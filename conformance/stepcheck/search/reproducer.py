"""From a failure that a search has met to one that a person can read.

The scenario is shrunk while it keeps its symptom and stays new. The smallest is then played once
more as `stepcheck replay` would play it, in a new process and with the full timeout, and that run
gives the story and the timeline. So what the report shows is what the user will see.
"""

import time

from attrs import evolve, frozen

from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.explain.failure import draw
from stepcheck.failures.findings import Finding
from stepcheck.failures.traits import traits_of
from stepcheck.generators.shrink import Shrinker
from stepcheck.run.client import last_requests_alone
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.sandbox import Sandbox
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Spent
from stepcheck_spec.scenario import Scenario

SHRINK_SCENARIOS, SHRINK_SECONDS = 4000, 20
"""For each failure."""

_UNREPEATABLE = (
    "It did not happen again in a new process: the engine is not deterministic, "
    "or keeps state from one instance to the next."
)


def explained(target: Target, sandbox: Sandbox, scenario: Scenario) -> Finding | None:
    """A scenario's failure in a new process, with its story and its timeline, if it has one."""
    sandbox.close()
    outcome, events = sandbox.trace(scenario)
    if (violation := outcome.violation) is None:
        return None
    return Finding(
        scenario,
        violation,
        traits_of(target, scenario, outcome),
        story.tell(violation, scenario.config, events),
        draw(scenario, target.profile, events, violation),
    )


@frozen
class Reducer:
    harness: Harness
    sandbox: Sandbox

    def reproducer(self, finding: Finding) -> Finding:
        """The smallest scenario with the same symptom that is still not known, explained."""
        for scenario in dict.fromkeys((self._smallest(finding), finding.scenario)):
            told = explained(self.harness.target, self.sandbox, scenario)
            if told and told.symptom == finding.symptom:
                return self._without_bystanders(told)
        bare = story.tell(finding.violation, finding.scenario.config, ())
        return evolve(finding, story=f"{bare}\n{_UNREPEATABLE}")

    def _smallest(self, finding: Finding) -> Scenario:
        allowance = Allowance(SHRINK_SCENARIOS, time.time() + SHRINK_SECONDS)

        def fails(scenario: Scenario) -> bool:
            allowance.spend()
            return self._fails_like(finding, scenario)

        shrinker = Shrinker(self.harness.target, finding.scenario, fails)
        try:
            return shrinker.shrink()
        except Spent:
            return shrinker.best

    def _fails_like(self, finding: Finding, scenario: Scenario) -> bool:
        shadow_only = not is_mismatch(finding.violation)
        outcome = self.sandbox.play(scenario, short_timeout=True, shadow_only=shadow_only)
        return self.harness.new_symptom(scenario, outcome) == finding.symptom

    def _without_bystanders(self, finding: Finding) -> Finding:
        """If it is the last request that fails, the scenario's own may have no part in that."""
        target, scenario, violation = self.harness.target, finding.scenario, finding.violation
        own = {request.id for request in scenario.requests}
        if not violation.requests or own.intersection(violation.requests):
            return finding
        alone = last_requests_alone(scenario, target.largest_request(scenario.config))
        if len(alone.requests) > len(own) or violation.clause == "hangs":
            return finding
        if not self._fails_like(finding, alone):
            return finding
        return explained(target, self.sandbox, alone) or finding
