"""Plays one scenario, and says whether it fails in a way that is new.

Every search goes through here, so every scenario meets every rule. Two kinds of failure need a
second look first. A hang costs the profile's whole timeout, so only the first of each kind is
waited out. And a last request that goes unserved is a leak only if a fresh engine can serve it.
"""

from collections.abc import Sequence

from attrs import evolve, frozen

from stepcheck.engines.target import Target
from stepcheck.failures.findings import Finding, Symptom
from stepcheck.failures.known import covers
from stepcheck.failures.traits import traits_of
from stepcheck.run.client import last_requests_alone
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.runner import Outcome
from stepcheck.run.sandbox import Player
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_SIMPLEST = Scenario(
    Config(max_batch_tokens=16, max_batch_requests=2, block_size=4, num_blocks=8, max_model_len=16),
    [ScriptedRequest("a", prompt=(7, 8, 9), max_tokens=2)],
)


@frozen
class Played:
    scenario: Scenario
    outcome: Outcome
    finding: Finding | None
    """Its failure, unless it has none or that is a known one."""


class Harness:
    def __init__(self, target: Target, player: Player, excuses: Sequence[Known] = ()) -> None:
        """`excuses` are the known failures whose own scenarios still fail."""
        self.target = target
        self._player = player
        self._excuses = excuses
        self._hangs: set[Symptom | None] = set()
        """How the hangs were charged that have been waited out in full."""

    def smoke_test(self) -> None:
        """Raise one set-up error for an adapter that cannot even be built."""
        violation = self._run(self.target.adapt(_SIMPLEST, oversize=False)).violation
        if violation and violation.call == "__init__":
            raise AdapterError(f"{violation.message}\n{violation.traceback}".rstrip())

    def play(self, scenario: Scenario, excusable: bool = True) -> list[Played]:
        """The scenario's own result comes last.

        If its last request is not served, that request is played alone on a fresh engine. If it
        fails there under another rule, nothing has leaked, and that run is the failure.
        """
        outcome, before = self._run(scenario), []
        if (leak := outcome.violation) and leak.clause == "last-request":
            alone = last_requests_alone(scenario, self.target.largest_request(scenario.config))
            fresh = self._run(alone)
            if fresh.violation and fresh.violation.rule != leak.rule:
                before = [Played(alone, fresh, self.new_failure(alone, fresh))]
                if not is_mismatch(fresh.violation):  # With a mismatch, it was served all the same.
                    exercised = outcome.exercised - {leak.rule}
                    outcome = evolve(outcome, violation=None, exercised=exercised)
        return [*before, Played(scenario, outcome, self.new_failure(scenario, outcome, excusable))]

    def new_failure(
        self, scenario: Scenario, outcome: Outcome, excusable: bool = True
    ) -> Finding | None:
        if (violation := outcome.violation) is None:
            return None
        traits = traits_of(self.target, scenario, outcome)
        if excusable and any(covers(each, scenario, violation, traits) for each in self._excuses):
            return None
        return Finding(scenario, violation, traits)

    def new_symptom(self, scenario: Scenario, outcome: Outcome) -> Symptom | None:
        finding = self.new_failure(scenario, outcome)
        return finding.symptom if finding else None

    def _run(self, scenario: Scenario) -> Outcome:
        """Once the engine is known to hang, a call that is far slower than any before is a hang."""
        short_timeout = bool(self._hangs)
        outcome = self._player.play(scenario, short_timeout)
        if (
            outcome.hung
            and short_timeout
            and self.new_symptom(scenario, outcome) not in self._hangs
        ):
            outcome = self._player.play(scenario)
        if outcome.hung:
            self._hangs.add(self.new_symptom(scenario, outcome))
        return outcome
