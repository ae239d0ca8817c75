"""report.html: the verdicts, and each failure as a timeline."""

from functools import partial

from markupsafe import Markup, escape

from stepcheck.explain import html
from stepcheck.failures.findings import Finding
from stepcheck.failures.saved import scenario_name
from stepcheck.report.verdicts import Report
from stepcheck.search.results import replay_command

_MOST_CHARACTERS = 3_000_000
"""Once the timelines have this many, no more are drawn."""


def render(report: Report) -> str:
    """The page is a convenience, so a fault in drawing it is told on the page, and fails no run."""
    try:
        return html.page(
            "report.html",
            report=report,
            failures=report.failures(),
            stories=_stories(report),
            drawings=_drawings(report),
            command=partial(_command, report),
        )
    except Exception as error:
        why = escape(f"{error!a:.300}")
        return f"<!doctype html><p>This page could not be drawn ({why}). See report.json."


def _stories(report: Report) -> dict[str, list[tuple[int, Finding]]]:
    """For each rule, the failures to tell and their places. A known defect is told only once."""
    told = [cause.finding for cause in report.causes]
    return {
        rule: [
            (index, finding)
            for index, finding in enumerate(result.findings)
            if result.failure or any(finding is each for each in told)
        ]
        for rule, result in report.rules.items()
    }


def _drawings(report: Report) -> dict[tuple[str, int], Markup]:
    """New failures come first, and every rule's first cause before any rule's second."""
    places = sorted(
        (not report.rules[rule].failure, index, rule)
        for rule, stories in _stories(report).items()
        for index, _ in stories
    )
    drawings, room = {}, _MOST_CHARACTERS
    for _, index, rule in places:
        timeline = report.rules[rule].findings[index].timeline if room > 0 else "this page is full"
        drawings[rule, index] = html.page_part("failure.html", run=timeline)
        room -= len(drawings[rule, index])
    return drawings


def _command(report: Report, finding: Finding, index: int) -> str:
    settings = report.settings
    path = settings.folder / scenario_name(finding.violation.rule, index)
    return replay_command(path, report.results.engine, settings.python, finding, "explain")
