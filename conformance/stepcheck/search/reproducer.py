"""From a failure that a search has met to one that a person can read.

The scenario is shrunk while it keeps its symptom and stays new. The smallest is then played once
more as `stepcheck replay` would play it, in a new process and with the full timeout, and that run
gives the story and the timeline. So what the report shows is what the user will see.
"""

import time
from contextlib import suppress

from attrs import evolve, frozen

from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.explain.failure import draw
from stepcheck.failures.findings import Finding
from stepcheck.generators.shrink import Shrinker
from stepcheck.run.client import last_requests_alone
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.sandbox import Sandbox
from stepcheck.run.terms import IN_FULL, Terms
from stepcheck.search.diagnosis import BRIEFLY, diagnose
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Spent
from stepcheck_spec.scenario import Scenario

SHRINK_SCENARIOS, SHRINK_SECONDS = 4000, 20
"""For each failure."""

_UNREPEATABLE = "It happened in a new process, but not every time: the engine is not deterministic."


def explained(
    target: Target,
    sandbox: Sandbox,
    scenario: Scenario,
    past: frozenset[str] = frozenset(),
    short_timeout: bool = False,
) -> Finding | None:
    """A scenario's failure in a new process, with its story and its timeline, if it has one."""
    sandbox.close()
    terms = Terms(past)
    outcome, events = sandbox.trace(scenario, terms, short_timeout)
    if (finding := Finding.of(target, scenario, terms, outcome)) is None:
        return None
    return evolve(
        finding,
        story=story.tell(finding.violation, scenario.config, events),
        timeline=draw(scenario, target.profile, events, finding.violation),
    )


@frozen
class Reducer:
    harness: Harness
    sandbox: Sandbox

    def reproducer(self, finding: Finding) -> Finding:
        """The smallest scenario with the same symptom that is still not known, explained."""
        smallest = self._smallest(finding)
        for each in (smallest,) if smallest is finding else (smallest, finding):
            if told := self._told(each):
                return self._without_bystanders(told)
        bare = story.tell(finding.violation, finding.scenario.config, ())
        return evolve(finding, story=f"{bare}\n{_UNREPEATABLE}")

    def diagnosed(self, finding: Finding) -> Finding:
        """With its deciding settings and its lifting in its story. A hang would take too long."""
        if finding.violation.clause == "hangs" or is_mismatch(finding.violation):
            return finding

        def fails(scenario: Scenario) -> bool:
            return self._failure_like(finding, scenario, BRIEFLY) is not None

        if _UNREPEATABLE in finding.story:
            return finding
        diagnosis = diagnose(self.harness.target, finding.scenario, fails)
        return evolve(finding, story=f"{finding.story}\n{diagnosis}")

    def _told(self, finding: Finding) -> Finding | None:
        told = explained(self.harness.target, self.sandbox, finding.scenario, finding.past)
        if told is None or told.symptom != finding.symptom:
            return None
        return evolve(told, why_new=finding.why_new)

    def _smallest(self, finding: Finding) -> Finding:
        allowance = Allowance(SHRINK_SCENARIOS, time.time() + SHRINK_SECONDS)
        failures = {finding.scenario: finding}

        def fails(scenario: Scenario) -> bool:
            terms = allowance.spend(self.harness.target.profile.patience)
            if alike := self._failure_like(finding, scenario, terms):
                failures[scenario] = alike
            return alike is not None

        shrinker = Shrinker(self.harness.target, finding.scenario, fails)
        with suppress(Spent):
            shrinker.shrink()
        return failures[shrinker.best]

    def _failure_like(self, finding: Finding, scenario: Scenario, terms: Terms) -> Finding | None:
        """One that came first in its run must stay first, not become an after-effect."""
        shadow_only = not is_mismatch(finding.violation)
        new = self.harness.new_failures(scenario, terms, shadow_only)
        return next(
            (each for each in new if each.symptom == finding.symptom and each.past <= finding.past),
            None,
        )

    def _without_bystanders(self, finding: Finding) -> Finding:
        """If it is the last request that fails, the scenario's own may have no part in that."""
        target, scenario, violation = self.harness.target, finding.scenario, finding.violation
        own = {request.id for request in scenario.requests}
        if not violation.requests or own.intersection(violation.requests):
            return finding
        alone = last_requests_alone(scenario, target.largest_request(scenario.config))
        if len(alone.requests) > len(own) or violation.clause == "hangs":
            return finding
        alike = self._failure_like(finding, alone, IN_FULL)
        return (alike and self._told(alike)) or finding
