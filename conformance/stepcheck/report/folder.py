"""What a run leaves in the report's folder."""

import json
from typing import Any

from attrs import evolve

from stepcheck.files.io import write_atomically
from stepcheck.report import html as report_page
from stepcheck.report import markdown as job_summary
from stepcheck.report.verdicts import DIVERGENCE, Report
from stepcheck.scenarios import scenario_file
from stepcheck.search.results import scenario_name
from stepcheck.search.settings import Settings
from stepcheck_spec import SPEC_VERSION

FORMAT = 1


def write(report: Report) -> None:
    """report.json comes last, so that the files it names are there."""
    folder = report.settings.folder
    for rule, result in report.rules.items():
        for index, finding in enumerate(result.findings):
            note = f"{report.results.engine} breaks {rule}: {finding.violation.message}"
            scenario = evolve(finding.scenario, note=note)
            scenario_file.save(folder / scenario_name(rule, index), scenario)
    if divergence := report.results.divergence:
        scenario_file.save(folder / DIVERGENCE, divergence.scenario)
    write_atomically(folder / "summary.md", job_summary.render(report))
    write_atomically(folder / "report.html", report_page.render(report))
    write_atomically(folder / "report.json", json.dumps(to_json(report), indent=2) + "\n")


def clear(settings: Settings) -> None:
    """Remove an earlier run's report, which would otherwise speak for this one if this one dies."""
    for name in ("report.json", "report.html", "summary.md"):
        (settings.folder / name).unlink(missing_ok=True)


def to_json(report: Report) -> dict[str, Any]:
    profile, totals = report.results.profile, report.results.totals
    divergence = report.results.divergence
    rows = {"compared_rows": totals.compared, "uncompared_rows": totals.uncompared}
    return {
        "format": FORMAT,
        "spec": SPEC_VERSION,
        "engine": report.results.engine,
        "seed": report.settings.seed,
        "scenarios": totals.scenarios,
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
            "known": [
                {"rule": each.rule, "reason": each.reason} for each, _ in report.results.known
            ],
        },
        "failed": list(report.failures()),
        "divergence": divergence and {"scenario": DIVERGENCE, "step": divergence.step},
        "config_ranges": totals.ranges,
        "exhausted": totals.exhausted and totals.exhausted._asdict(),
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
