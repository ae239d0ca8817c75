"""From the evidence of a run to a verdict per rule, and to report.json."""

import json
import shlex
from enum import StrEnum
from typing import Any

from attrs import evolve, field, frozen

from stepcheck import scenario_file
from stepcheck.errors import printable
from stepcheck.files import write_atomically
from stepcheck.real_model import is_mismatch
from stepcheck.settings import Settings
from stepcheck.tally import Finding, Tally
from stepcheck_spec import SPEC_VERSION
from stepcheck_spec.profile import Known, Profile
from stepcheck_spec.rules import POLICY, RULES
from stepcheck_spec.rules.base import Rule, count

FORMAT = 1


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    KNOWN = "known"
    WAIVED = "waived"
    NOT_EXERCISED = "not-exercised"
    NOT_APPLICABLE = "not-applicable"


def _without_predicates(profile: Profile) -> Profile:
    return evolve(profile, known=[evolve(known, when=None) for known in profile.known])


@frozen
class Evidence:
    """All that a run found out. It pickles, so that it can travel between xdist workers."""

    engine: str
    profile: Profile = field(converter=_without_predicates)
    tally: Tally
    known: list[Finding | None]
    """What the scenario of each of `profile.known` gave."""


@frozen
class Result:
    """One rule's verdict."""

    verdict: Verdict
    exercised: int
    remark: str = ""
    failure: str | None = None
    """Why its test fails, if it does."""
    findings: tuple[Finding, ...] = ()
    """One for each cause, the smallest first."""


def is_applicable(rule: type[Rule], profile: Profile) -> bool:
    if rule in POLICY:
        return rule.id in profile.promises
    return rule.needs is None or rule.needs in profile.features


class Report:
    def __init__(self, evidence: Evidence, settings: Settings) -> None:
        self.evidence = evidence
        self.settings = settings
        self.rules = {rule.id: self._judge(rule) for rule in RULES.values()}

    def write(self) -> None:
        for result in self.rules.values():
            for index, finding in enumerate(result.findings):
                violation = finding.violation
                note = f"{self.evidence.engine} breaks {violation.rule}: {violation.message}"
                path = self.settings.folder / _file_name(violation.rule, index)
                scenario_file.save(path, evolve(finding.scenario, note=note))
        write_atomically(
            self.settings.folder / "report.json", json.dumps(self.to_json(), indent=2) + "\n"
        )

    def to_json(self) -> dict[str, Any]:
        profile, tally = self.evidence.profile, self.evidence.tally
        rows = {"compared_rows": tally.compared, "uncompared_rows": tally.uncompared}
        return {
            "format": FORMAT,
            "spec": SPEC_VERSION,
            "engine": self.evidence.engine,
            "seed": self.settings.seed,
            "scenarios": tally.scenarios,
            "steps": tally.steps,
            "model": rows if self.settings.model else None,
            "rules": {rule: self._result_json(rule) for rule in self.rules},
            "profile": {
                "features": sorted(profile.features),
                "promises": sorted(profile.promises),
                "waivers": profile.waivers,
                "options": profile.options,
                "patience": profile.patience,
                "timeout": profile.timeout,
                "known": [{"rule": known.rule, "reason": known.reason} for known in profile.known],
            },
            "config_ranges": tally.ranges,
            "exhausted": tally.exhausted and tally.exhausted._asdict(),
        }

    def _result_json(self, rule: str) -> dict[str, Any]:
        result = self.rules[rule]
        causes = [
            {
                "clause": finding.violation.clause,
                "scenario": _file_name(rule, index),
                "explanation": finding.story,
            }
            for index, finding in enumerate(result.findings)
        ]
        return {
            "verdict": result.verdict,
            "exercised": result.exercised,
            "broken": self.evidence.tally.broken[rule],
            "remark": result.remark,
            **({"scenario": causes[0]["scenario"], "causes": causes} if causes else {}),
        }

    def _judge(self, rule: type[Rule]) -> Result:
        profile, tally = self.evidence.profile, self.evidence.tally
        exercised = tally.exercised[rule.id]
        found = [each for cause, each in tally.findings.items() if cause.rule == rule.id]
        if findings := tuple(sorted(found, key=lambda finding: finding.size)):
            remark = findings[0].violation.message
            return Result(Verdict.FAIL, exercised, remark, self._explain(findings), findings)
        if rule.id in profile.waivers:
            return Result(Verdict.WAIVED, exercised, profile.waivers[rule.id])
        shown = zip(profile.known, self.evidence.known, strict=True)
        if known := [(each, finding) for each, finding in shown if each.rule == rule.id]:
            return _known(known, exercised)
        if not is_applicable(rule, profile):
            remark = "not promised" if rule in POLICY else f"needs the feature {rule.needs}"
            return Result(Verdict.NOT_APPLICABLE, 0, remark)
        if exercised:
            return Result(Verdict.PASS, exercised)
        remark = f"it could not have failed: in no scenario {rule.exercised_when}"
        failure = f"{rule.id} was not exercised; {remark}." if self.settings.strict else None
        return Result(Verdict.NOT_EXERCISED, 0, remark, failure)

    def _explain(self, findings: tuple[Finding, ...]) -> str:
        parts = []
        for index, finding in enumerate(findings):
            path = self.settings.folder / _file_name(finding.violation.rule, index)
            flags = ["--python", self.settings.python] if self.settings.python else []
            flags += ["--model"] if is_mismatch(finding.violation) else []
            command = shlex.join(
                ["stepcheck", "replay", str(path), "--engine", self.evidence.engine, *flags]
            )
            requests, steps = len(finding.scenario.requests), finding.violation.step + 1
            size = f"{count(requests, 'request')}, {count(steps, 'step')}"
            parts.append(f"{finding.story}\nSmallest scenario: {size}. Run it again:  {command}")
        return printable("\n\nThe rule is also broken in another way:\n".join(parts))


def _known(entries: list[tuple[Known, Finding | None]], exercised: int) -> Result:
    for known, finding in entries:
        if finding is None:
            fixed = f"{known.scenario} no longer breaks {known.rule}"
            remark = f"{fixed}: remove this entry ({known.reason})"
            return Result(Verdict.FAIL, exercised, remark, printable(remark))
    findings = sorted((finding for _, finding in entries if finding), key=lambda each: each.size)
    remark = "; ".join(known.reason for known, _ in entries)
    return Result(Verdict.KNOWN, max(exercised, len(entries)), remark, None, tuple(findings))


def clear(settings: Settings) -> None:
    """Remove an earlier run's report, which would otherwise speak for this one if this one dies."""
    (settings.folder / "report.json").unlink(missing_ok=True)


def _file_name(rule: str, index: int) -> str:
    return f"{rule}.{index + 1}.json" if index else f"{rule}.json"
