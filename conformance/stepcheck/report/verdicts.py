"""From the results of a run to a verdict per rule."""

from enum import StrEnum

from attrs import evolve, frozen

from stepcheck.failures.baseline import Entry
from stepcheck.failures.findings import Finding
from stepcheck.files.errors import printable
from stepcheck.run import real_model
from stepcheck.run.real_model import is_mismatch
from stepcheck.search.results import Results, replay_command, scenario_name
from stepcheck.search.settings import Settings
from stepcheck_spec.profile import Known
from stepcheck_spec.rules.base import Rule, count
from stepcheck_spec.rules.catalogue import POLICY, applicable, catalogue
from stepcheck_spec.rules.own import Listed
from stepcheck_spec.rules.reclaim import Reclaim

DIVERGENCE = "not-deterministic.json"
_ON_TRUST = "on the word of free_blocks: no request that fits can fill a pool of several blocks"
_NARROW = {"max_batch_tokens": 4, "max_batch_requests": 2, "num_blocks": 4, "largest_request": 8}
"""A search in which one of these stays lower cannot show much."""
_ACCEPT = "If that is meant, run the suite again with --stepcheck-accept=REASON."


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


class Report:
    def __init__(self, results: Results, settings: Settings) -> None:
        self.results = results
        self.settings = settings
        self.rules = {rule.id: self._hold_to_baseline(rule) for rule in catalogue(results.profile)}

    def failures(self) -> dict[str, str]:
        """Why the run fails, under the id of a rule or under `baseline`."""
        failures = {rule: result.failure for rule, result in self.rules.items()}
        failures["baseline"] = self.drift()
        return {name: failure for name, failure in failures.items() if failure}

    def drift(self) -> str | None:
        """What the baseline has that the profile or the project no longer does."""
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
        return printable(" ".join([*messages, _ACCEPT])) if messages else None

    def notes(self) -> list[str]:
        """What a reader must know to weigh the verdicts."""
        results, totals = self.results, self.results.totals
        ranges = [
            f"{name} {int(least)}" + (f"..{int(most)}" if most != least else "")
            for name, (least, most) in totals.ranges.items()
        ]
        notes = [
            f"Features: {', '.join(sorted(results.profile.features)) or 'none'}.",
            f"Searched, after fit: {', '.join(ranges)}.",
        ]
        highest = {name: most for name, (_, most) in totals.ranges.items()}
        if narrow := [name for name, least in _NARROW.items() if highest.get(name, least) < least]:
            limits = ", ".join(f"{name} to {highest[name]}" for name in narrow)
            notes.append(f"A NARROW SEARCH: the adapter holds {limits}, so a pass says little.")
        if scope := totals.exhausted:
            outcome = f"{scope.conforming:,} of {scope.scenarios:,} conform"
            notes.append(f"Played every scenario within these bounds ({outcome}): {scope.bounds}.")
        if self.settings.model:
            notes.append(real_model.describe(totals.compared, totals.uncompared))
        if results.skipped:
            notes.append(f"Skipped for want of a feature: {', '.join(results.skipped)}.")
        if divergence := results.divergence:
            notes.append(
                f"The engine is not deterministic: two runs of {self.settings.folder / DIVERGENCE} "
                f"differ at step {divergence.step}. One seed may give other verdicts. Look for "
                "a clock, a random choice, the order of a set, or state that outlives an instance."
            )
        if baseline := results.baseline:
            verb = "Wrote" if self.settings.accept else "Held to"
            notes.append(
                f"{verb} {baseline.index}: {count(len(baseline.entries), 'known failure')}."
            )
        notes.append(
            f"{totals.scenarios:,} scenarios, {totals.steps:,} steps, seed {self.settings.seed}."
        )
        return [printable(note) for note in notes]

    def _hold_to_baseline(self, rule: type[Rule] | Listed) -> Result:
        result, baseline = self._judge(rule), self.results.baseline
        unchecked = Verdict.WAIVED, Verdict.NOT_EXERCISED, Verdict.NOT_APPLICABLE
        if not (baseline and rule.id in baseline.checked and result.verdict in unchecked):
            return result
        change = f"{rule.id} is checked in {baseline.index}, and is now {result.verdict}"
        return evolve(result, failure=printable(f"{change} ({result.remark}). {_ACCEPT}"))

    def _judge(self, rule: type[Rule] | Listed) -> Result:
        profile, totals = self.results.profile, self.results.totals
        exercised = totals.exercised[rule.id]
        found = [each for each in totals.findings.values() if each.violation.rule == rule.id]
        if findings := tuple(sorted(found, key=lambda finding: finding.size)):
            remark = findings[0].violation.message
            return Result(Verdict.FAIL, exercised, remark, self._explain(findings), findings)
        if rule.id in profile.waivers:
            return Result(Verdict.WAIVED, exercised, profile.waivers[rule.id])
        if known := [(each, shown) for each, shown in self.results.known if each.rule == rule.id]:
            return self._known(known, exercised)
        if rule not in applicable(profile):
            remark = "not promised" if rule in POLICY else f"needs the feature {rule.needs}"
            return Result(Verdict.NOT_APPLICABLE, 0, remark)
        if exercised:
            trusting = rule is Reclaim and not totals.pool_fillers
            return Result(Verdict.PASS, exercised, _ON_TRUST * trusting)
        remark = f"it could not have failed: in no scenario {rule.exercised_when}"
        failure = f"{rule.id} was not exercised; {remark}." if self.settings.strict else None
        return Result(Verdict.NOT_EXERCISED, 0, remark, failure)

    def _explain(self, findings: tuple[Finding, ...]) -> str:
        parts = []
        for index, finding in enumerate(findings):
            path = self.settings.folder / scenario_name(finding.violation.rule, index)
            model = is_mismatch(finding.violation)
            command = replay_command(path, self.results.engine, self.settings.python, model)
            requests, steps = len(finding.scenario.requests), finding.violation.step + 1
            size = f"{count(requests, 'request')}, {count(steps, 'step')}"
            again = f"Smallest scenario: {size}. Run it again:  {command}"
            parts.append("\n".join([finding.story, again, *self._upgrade_note(finding)]))
        return printable("\n\nThe rule is also broken in another way:\n".join(parts))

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

    def _known(self, entries: list[tuple[Known, Finding | None]], exercised: int) -> Result:
        if fixed := [self._fixed(known) for known, finding in entries if finding is None]:
            return Result(Verdict.FAIL, exercised, fixed[0], printable("\n".join(fixed)))
        findings = sorted((each for _, each in entries if each), key=lambda each: each.size)
        remark = "; ".join(dict.fromkeys(known.reason for known, _ in entries))
        return Result(Verdict.KNOWN, max(exercised, len(entries)), remark, None, tuple(findings))

    def _fixed(self, known: Known) -> str:
        text = f"{known.scenario} no longer breaks {known.rule}: remove this entry ({known.reason})"
        if isinstance(known, Entry) and (baseline := self.results.baseline):
            return (
                f"{text} from {baseline.index}, by hand or with --stepcheck-accept. "
                "Leave the scenario, which stays as a regression test."
            )
        return text
