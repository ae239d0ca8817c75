"""From the results of a run to a verdict per rule."""

from enum import StrEnum

from attrs import evolve, frozen

from stepcheck.failures.findings import Finding
from stepcheck.failures.saved import scenario_name
from stepcheck.report.causes import causes_of
from stepcheck.report.evidence import is_of_full_length, shortfalls
from stepcheck.report.notes import notes, shown
from stepcheck.search.results import Listing, Results, replay_command
from stepcheck.search.settings import Settings
from stepcheck_spec.rules.base import Rule, count
from stepcheck_spec.rules.catalogue import CORE, POLICY, applicable, catalogue
from stepcheck_spec.rules.exclusions import ExclusionReason
from stepcheck_spec.rules.own import Listed
from stepcheck_spec.rules.reclaim import Reclaim

_REASONS_TOLD = 2
_ON_TRUST = (
    "it passes on the word of free_blocks: no request that fits can fill a pool of several blocks"
)
_ACCEPT = "If that is meant, run the suite again with --stepcheck-accept=REASON."
_TO_EXERCISE = (
    "So it went unchecked. Have the adapter show what the rule needs, such as each row's `blocks` "
    "and each step's `free_blocks`, and let `fit` keep limits small. If it cannot, waive the rule "
    "in the profile, or record this with --stepcheck-accept=REASON."
)


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    KNOWN = "known"
    WAIVED = "waived"
    NOT_EXERCISED = "not-exercised"
    NOT_APPLICABLE = "not-applicable"


@frozen
class Result:
    """One rule's verdict."""

    verdict: Verdict
    exercised: int
    remark: str = ""
    failure: str | None = None
    """Why its test fails, if it does."""
    findings: tuple[Finding, ...] = ()
    """One for each symptom, the smallest first."""
    also_known: tuple[Finding, ...] = ()
    """Its known failures, if the verdict is another, as when it has a new failure too."""

    @property
    def reproducers(self) -> tuple[Finding, ...]:
        """In the order of their files."""
        return self.findings + self.also_known


class Report:
    def __init__(self, results: Results, settings: Settings) -> None:
        self.results = results
        self.settings = settings
        self.causes = list(causes_of(results))
        self.rules = {rule.id: self._hold_to_baseline(rule) for rule in catalogue(results.profile)}

    def failures(self) -> dict[str, str]:
        """Why the run fails, under the id of a rule, under `baseline` or under `evidence`."""
        failures = {rule: result.failure for rule, result in self.rules.items()}
        failures["baseline"] = self._drift()
        failures["evidence"] = "\n".join(shortfalls(self.results, self.settings))
        return {name: shown(text, self.settings) for name, text in failures.items() if text}

    def notes(self) -> list[str]:
        return notes(self.results, self.settings)

    def _drift(self) -> str | None:
        """What the baseline has that the adapter or the project no longer does."""
        if not (baseline := self.results.baseline):
            return None
        rules = baseline.checked | {entry.rule for entry in baseline.entries}
        losses = {
            "the profile has dropped": baseline.features - self.results.profile.features,
            "pyproject.toml does not list among the rules": rules - self.rules.keys(),
        }
        messages = [
            f"{baseline.index} has {', '.join(sorted(lost))}, which {how}."
            for how, lost in losses.items()
            if lost
        ]
        if narrowed := self.results.narrowed:
            messages.append(
                f"The adapter no longer takes all that {baseline.index} records as checked: "
                f"it now changes {', '.join(narrowed)}."
            )
        return " ".join([*messages, _ACCEPT]) if messages else None

    def _hold_to_baseline(self, rule: type[Rule] | Listed) -> Result:
        result, baseline = self._judge(rule), self.results.baseline
        if result.verdict is not Verdict.KNOWN:
            result = evolve(result, also_known=self._known_findings(rule.id))
        unchecked = [Verdict.WAIVED, Verdict.NOT_APPLICABLE]
        if not (self.settings.focus or self.settings.is_a_part):
            unchecked.append(Verdict.NOT_EXERCISED)
        if not (baseline and rule.id in baseline.checked and result.verdict in unchecked):
            return result
        change = f"{rule.id} is checked in {baseline.index}, and is now {result.verdict}"
        return evolve(result, failure=f"{change} ({result.remark}). {_ACCEPT}")

    def _judge(self, rule: type[Rule] | Listed) -> Result:
        profile, totals = self.results.profile, self.results.totals
        exercised = totals.exercised[rule.id]
        found = [each for each in totals.findings.values() if each.violation.rule == rule.id]
        if findings := tuple(sorted(found, key=lambda finding: finding.size)):
            remark = findings[0].violation.message
            return Result(Verdict.FAIL, exercised, remark, self._explain(findings), findings)
        if rule.id in profile.waivers:
            return Result(Verdict.WAIVED, exercised, profile.waivers[rule.id])
        if known := self._known(rule.id, exercised):
            return known
        if rule not in applicable(profile):
            lack = f"it needs the feature {rule.needs}"
            remark = "it is not promised" if rule in POLICY else lack
            return Result(Verdict.NOT_APPLICABLE, 0, remark)
        if exercised:
            trusting = rule is Reclaim and not totals.pool_fillers
            return Result(Verdict.PASS, exercised, _ON_TRUST * trusting)
        remark = f"it could not have failed: that takes a scenario in which {rule.exercised_when}"
        failure = f"{rule.id} was not exercised; {remark}. {_TO_EXERCISE}"
        return Result(Verdict.NOT_EXERCISED, 0, remark, failure if self._is_owed(rule) else None)

    def _is_owed(self, rule: type[Rule] | Listed) -> bool:
        """Whether the run fails if it has not exercised the rule."""
        if self.settings.is_a_part:
            return False
        if self.settings.strict or self.settings.focus:
            return self.settings.strict or rule.id in self.settings.focus
        baseline, totals = self.results.baseline, self.results.totals
        # An engine that gives no reasons has claimed nothing, so nothing has gone unchecked.
        if rule not in CORE or rule is ExclusionReason or totals.findings:
            return False
        is_recorded = baseline is not None and rule.id in baseline.unexercised
        return is_of_full_length(totals, self.settings) and not is_recorded

    def _explain(self, findings: tuple[Finding, ...]) -> str:
        parts = []
        for index, finding in enumerate(findings):
            path = self.settings.folder / scenario_name(finding.violation.rule, index)
            command = replay_command(path, self.results.engine, self.settings.python, finding)
            requests, steps = len(finding.scenario.requests), finding.violation.step + 1
            size = f"{count(requests, 'request')}, {count(steps, 'step')}"
            again = f"Smallest scenario: {size}. Run it again:  {command}"
            behind = (
                finding.past and f"It comes after a break of {', '.join(sorted(finding.past))}."
            )
            lines = [finding.story, behind, finding.why_new, again, *self._upgrade_note(finding)]
            parts.append("\n".join(line for line in lines if line))
        return "\n\nThe rule is also broken in another way:\n".join(parts)

    def _upgrade_note(self, finding: Finding) -> list[str]:
        """An inherited profile gains features with an upgrade, while the engine is the same."""
        if not (baseline := self.results.baseline):
            return []
        gained = finding.traits & (self.results.profile.features - baseline.features)
        if not gained:
            return []
        return [
            f"This failure uses {', '.join(sorted(gained))}, which was not checked when "
            f"{baseline.index} was written. So it may be an old defect that an upgrade of "
            "stepcheck has brought to light, since a subclass inherits the features of a built-in "
            "adapter. To live with it, run the suite again with --stepcheck-accept=REASON."
        ]

    def _known(self, rule: str, exercised: int) -> Result | None:
        entries = [each for each in self.results.known if each.rule == rule]
        if fixed := [self._fixed(each) for each in entries if each.finding is None]:
            return Result(Verdict.FAIL, exercised, fixed[0], "\n".join(fixed))
        causes = [each for each in self.causes if any(rule == one.rule for one in each.failures)]
        if not causes:
            return None
        findings = self._known_findings(rule)
        remark = "; ".join(cause.reason for cause in causes[:_REASONS_TOLD])
        if len(causes) > _REASONS_TOLD:
            remark += f"; and {len(causes) - _REASONS_TOLD} more in the report"
        return Result(Verdict.KNOWN, max(exercised, len(causes)), remark, None, findings)

    def _known_findings(self, rule: str) -> tuple[Finding, ...]:
        live = (each.finding for each in self.results.known if each.rule == rule and each.finding)
        return tuple(sorted(live, key=lambda finding: finding.size))

    def _fixed(self, known: Listing) -> str:
        text = f"{known.scenario} no longer breaks {known.rule}: remove this entry ({known.reason})"
        if known.in_baseline and (baseline := self.results.baseline):
            text += (
                f" from {baseline.index}, by hand or with --stepcheck-accept. "
                "Leave the scenario, which stays as a regression test."
            )
        return shown(text, self.settings)
