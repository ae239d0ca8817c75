"""What a run leaves in the report's folder."""

import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from attrs import asdict

from stepcheck.failures.saved import failures_in, save_with_note, scenario_name
from stepcheck.files import outputs
from stepcheck.files.errors import InputError
from stepcheck.files.io import write_atomically
from stepcheck.report import html as report_page
from stepcheck.report import markdown as job_summary
from stepcheck.report.causes import Cause
from stepcheck.report.notes import DIVERGENCE, UNREPEATED, versions
from stepcheck.report.verdicts import Report
from stepcheck.scenarios import scenario_file
from stepcheck_spec import SPEC_VERSION

FORMAT = 1
DEFAULT_NAME = ".stepcheck"
_REPORTS = {
    "report.json": outputs.REPORT,
    "report.html": outputs.REPORT_PAGE,
    "summary.md": outputs.SUMMARY,
}


def clear(folder: Path) -> None:
    """Remove an earlier run's report, which would otherwise speak for this one if this one dies."""
    for name, kind in _REPORTS.items():
        is_in_our_folder = folder.name == DEFAULT_NAME and (folder / name).is_file()
        if is_in_our_folder or outputs.is_ours(folder / name, kind):
            (folder / name).unlink(missing_ok=True)


def claim(folder: Path, rules: Collection[str]) -> None:
    """Make the folder ready, or refuse if a file of the user's has a name that a run may write."""
    outputs.check_outputs((folder / name, kind) for name, kind in _REPORTS.items())
    ours = {path for path, _, _ in failures_in(folder)}
    for path in sorted({*folder.glob("*.json")} - ours):
        is_plainly_ours = folder.name == DEFAULT_NAME and outputs.is_ours(path, outputs.FAILURE)
        if re.sub(r"\.\d+$", "", path.stem) in rules and not is_plainly_ours:
            raise InputError(outputs.in_the_way(path, outputs.FAILURE))
    folder.mkdir(parents=True, exist_ok=True)
    if folder.name == DEFAULT_NAME and not (folder / ".gitignore").exists():
        (folder / ".gitignore").write_text("*\n")


def write(report: Report) -> None:
    """report.json comes last, so that the files it names are there."""
    folder, results = report.settings.folder, report.results
    for rule, result in report.rules.items():
        for index, finding in enumerate(result.reproducers):
            save_with_note(folder / scenario_name(rule, index), results.engine, finding)
    if divergence := results.divergence:
        scenario_file.save(folder / DIVERGENCE, divergence.scenario)
    if unrepeated := next(iter(results.totals.unrepeated.values()), None):
        scenario_file.save(folder / UNREPEATED, unrepeated.scenario)
    write_atomically(folder / "summary.md", job_summary.render(report))
    write_atomically(folder / "report.html", report_page.render(report))
    write_atomically(folder / "report.json", json.dumps(to_json(report), indent=2) + "\n")


def to_json(report: Report) -> dict[str, Any]:
    profile, totals = report.results.profile, report.results.totals
    divergence, base = report.results.divergence, report.results.base
    rows = {"compared_rows": totals.compared, "uncompared_rows": totals.uncompared}
    return {
        "format": FORMAT,
        "spec": SPEC_VERSION,
        "engine": report.results.engine,
        "origins": list(map(asdict, report.results.origins)),
        "base": None if base is None else list(map(asdict, base)),
        "versions": versions(),
        "seed": report.settings.seed,
        "focus": report.settings.focus,
        "scenarios": totals.scenarios,
        "cut": totals.cut,
        "swallowed": totals.swallowed,
        "steps": totals.steps,
        "model": rows if report.settings.model else None,
        "rules": {rule: _result_json(report, rule) for rule in report.rules},
        "profile": {
            "features": sorted(profile.features),
            "promises": sorted(profile.promises),
            "waivers": profile.waivers,
            "options": profile.options,
            "patience": profile.patience,
            "timeout": profile.timeout,
            "known": [{"rule": each.rule, "reason": each.reason} for each in report.results.known],
        },
        "known": [_cause_json(report, cause) for cause in report.causes],
        "failed": list(report.failures()),
        "failures": report.failures(),
        "not_repeated": [
            {"rule": each.violation.rule, "message": each.violation.message}
            for each in totals.unrepeated.values()
        ],
        "divergence": divergence and {"scenario": DIVERGENCE, "step": divergence.step},
        "config_ranges": totals.ranges,
        "exhausted": totals.exhausted and totals.exhausted._asdict(),
        "notes": report.notes(),
    }


def _cause_json(report: Report, cause: Cause) -> dict[str, Any]:
    return {
        "reason": cause.reason,
        "excused_by": cause.how,
        "symptoms": [
            each._asdict() | {"failures": times} for each, times in cause.failures.items()
        ],
        "explanation": cause.finding.story,
    }


def _result_json(report: Report, rule: str) -> dict[str, Any]:
    result = report.rules[rule]
    causes = [
        {
            "clause": finding.violation.clause,
            "scenario": scenario_name(rule, index),
            "explanation": finding.story,
        }
        for index, finding in enumerate(result.findings)
    ]
    return {
        "verdict": result.verdict,
        "exercised": result.exercised,
        "broken": report.results.totals.broken[rule],
        "remark": result.remark,
        **({"scenario": causes[0]["scenario"], "causes": causes} if causes else {}),
    }
