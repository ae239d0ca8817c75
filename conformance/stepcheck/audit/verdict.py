"""Finds which defects a deployment has, and for each what decides it and what avoids it."""

import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from attrs import frozen

from stepcheck.audit.trials import Trials
from stepcheck.explain.story import describe_request
from stepcheck.failures.findings import Finding
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.edits import features_in
from stepcheck.search import live
from stepcheck.search.comparisons import Comparisons
from stepcheck.search.diagnosis import BRIEFLY, deciding_settings
from stepcheck.search.excuses import Excuses
from stepcheck.search.harness import Harness
from stepcheck_spec.profile import Known
from stepcheck_spec.rules.base import count
from stepcheck_spec.scenario import Scenario

_LIFTS, _SECONDS_FOR_EACH = 120, 15
"""The guesses for one known defect."""
_MOST_REQUESTS_TOLD = 4


@frozen
class Defect:
    name: str | None
    """Of its scenario in the findings, or None if it is not listed there."""
    rule: str
    reason: str
    deciding_flags: list[str]
    traffic: list[str]
    avoided_by: str | None
    scenario: Scenario


@frozen
class Verdict:
    defects: list[Defect]
    not_reached: list[str]
    """Known defects whose settings are all on, but which did not show at these sizes."""
    scenarios: int


def audit(trials: Trials, off_by_flag: Mapping[str, str], seconds: float, seed: int) -> Verdict:
    target = trials.target
    listed = live.for_this_release(target, target.profile.known)
    with Sandbox(target.engine) as sandbox, Comparisons(target) as comparisons:
        Harness(target, sandbox).smoke_test()
        shown = [known for known in listed if live.shown(target, sandbox, known)]
        auditor = _Auditor(trials, Harness(target, sandbox, Excuses(target, shown, comparisons)))
        suspects = [known for known in shown if trials.could_have(_scenario(known))]
        for known in suspects:
            if known not in auditor.found:
                auditor.shows(known, trials.lifts(_scenario(known), _LIFTS), keep=True)
        auditor.search(seconds, seed)
        defects = [auditor.explain(*each, off_by_flag) for each in auditor.found.items()]
    not_reached = [
        known.reason for known in suspects if known in auditor.tried - auditor.found.keys()
    ]
    return Verdict(defects, not_reached, auditor.played)


def _scenario(known: Known) -> Scenario:
    return scenario_file.load(Path(known.scenario))


def _traffic(scenario: Scenario) -> Iterator[str]:
    for request in scenario.requests[:_MOST_REQUESTS_TOLD]:
        aborted = f", aborted at step {request.aborts}" * (request.aborts is not None)
        yield f"at step {request.arrives}, {describe_request(request, scenario.config)}{aborted}"
    if (untold := len(scenario.requests) - _MOST_REQUESTS_TOLD) > 0:
        yield f"{untold} more"
    if scenario.transfer_failures:
        yield "with a transfer that fails"
    if scenario.transfer_delays:
        yield f"with a transfer that takes {count(max(scenario.transfer_delays), 'step')}"
    yield f"with {scenario.config.num_blocks:,} blocks free"


class _Auditor:
    def __init__(self, trials: Trials, harness: Harness) -> None:
        self.found: dict[Known | str, Finding] = {}
        """A failure that no cure mends is filed under its symptom."""
        self.tried: set[Known | str] = set()
        self.played = 0
        self._trials, self._harness = trials, harness

    def search(self, seconds: float, seed: int) -> None:
        deadline = time.time() + seconds
        for scenario in self._trials.drawn(count=int(seconds * _LIFTS), seed=seed):
            self.found = self._causes(scenario) | self.found
            if time.time() > deadline:
                return

    def shows(self, cause: Known | str, scenarios: Iterable[Scenario], keep: bool = False) -> bool:
        deadline = time.time() + _SECONDS_FOR_EACH
        for scenario in scenarios:
            if isinstance(cause, Known) and cause.when and not cause.when(scenario):
                continue
            self.tried.add(cause)
            causes = self._causes(scenario)
            if keep:
                self.found = causes | self.found
            if cause in causes or time.time() > deadline:
                return cause in causes
        return False

    def explain(
        self, cause: Known | str, finding: Finding, off_by_flag: Mapping[str, str]
    ) -> Defect:
        trials, scenario = self._trials, finding.scenario
        deciding = list(
            deciding_settings(trials.target, scenario, lambda s: self.shows(cause, [s]))
        )
        cures = (name for name in off_by_flag if name in deciding and self._avoids(name, cause))
        avoided_by = next((off_by_flag[name] for name in cures), None)
        flags = trials.deployment.flags
        return Defect(
            Path(cause.scenario).stem if isinstance(cause, Known) else None,
            finding.violation.rule,
            cause.reason if isinstance(cause, Known) else finding.violation.message,
            [*dict.fromkeys(flags[name] for name in deciding if name in flags)],
            list(_traffic(scenario)),
            avoided_by,
            scenario,
        )

    def _avoids(self, setting: str, cause: Known | str) -> bool:
        """That one scenario passes is not enough, since other traffic might set it off."""
        if not isinstance(cause, Known):
            return True
        stored = _scenario(cause)
        if setting not in {*features_in(stored), *stored.config.options}:
            return False  # It is known to show without.
        return not self.shows(cause, self._trials.switched_off(setting).lifts(stored, _LIFTS))

    def _causes(self, scenario: Scenario) -> dict[Known | str, Finding]:
        self.played += 1
        causes: dict[Known | str, Finding] = {}
        for played in self._harness.play(scenario, BRIEFLY):
            causes |= dict(played.excused[:1])
            causes |= {str(finding.symptom): finding for finding in played.new[:1]}
        return causes
