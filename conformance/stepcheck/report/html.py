"""report.html: the verdicts, and each failure as a timeline."""

from collections.abc import Iterator
from pathlib import Path

from attrs import frozen
from markupsafe import Markup, escape

from stepcheck.explain import html
from stepcheck.failures.findings import Finding
from stepcheck.failures.saved import scenario_name
from stepcheck.report.causes import Cause
from stepcheck.report.headline import headline
from stepcheck.report.verdicts import Report, Verdict
from stepcheck.search.results import replay_command

_MOST_CHARACTERS = 3_000_000
"""Once the timelines have this many, no more are drawn."""


@frozen
class _Told:
    """A failure whose story is on the page."""

    rule: str
    index: int
    """Its place among the rule's files."""
    finding: Finding
    cause: Cause | None
    """None if it is new."""
    command: str

    @property
    def anchor(self) -> str:
        return f"failure-{self.rule}-{self.index}"


@frozen
class _Section:
    """One rule's failures. A known defect is told only once, though it may break several rules."""

    told: list[_Told]
    told_elsewhere: list[tuple[Cause, str]]
    """With the anchor of its story."""

    @property
    def has_new(self) -> bool:
        return any(each.cause is None for each in self.told)

    @property
    def has_known(self) -> bool:
        return bool(self.told_elsewhere) or any(each.cause for each in self.told)


def render(report: Report) -> str:
    """The page is a convenience, so a fault in drawing it is told on the page, and fails no run."""
    try:
        told = list(_told(report))
        return html.page(
            "report.html",
            report=report,
            headline=headline(report),
            failures=report.failures(),
            sections=dict(_sections(report, told)),
            drawings=_drawings(told),
            folder=Path.cwd(),
        )
    except Exception as error:
        why = escape(f"{error!a:.300}")
        return f"<!doctype html><p>This page could not be drawn ({why}). See report.json."


def _told(report: Report) -> Iterator[_Told]:
    settings, engine = report.settings, report.results.engine
    for rule, result in report.rules.items():
        for index, finding in enumerate(result.reproducers):
            cause = next((each for each in report.causes if each.finding is finding), None)
            if cause or (result.verdict is Verdict.FAIL and index < len(result.findings)):
                path = settings.folder / scenario_name(rule, index)
                command = replay_command(path, engine, settings.python, finding, "explain")
                yield _Told(rule, index, finding, cause, command)


def _sections(report: Report, told: list[_Told]) -> Iterator[tuple[str, _Section]]:
    for rule, result in report.rules.items():
        elsewhere = [
            (each.cause, each.anchor)
            for each in told
            if each.cause and each.rule != rule
            if any(symptom.rule == rule for symptom in each.cause.failures)
        ]
        own = [each for each in told if each.rule == rule]
        if own or elsewhere or result.failure:
            yield rule, _Section(own, elsewhere)


def _drawings(told: list[_Told]) -> dict[str, Markup]:
    """New failures come first, and every rule's first one before any rule's second."""
    drawings, room = {}, _MOST_CHARACTERS
    for each in sorted(told, key=lambda each: (each.cause is not None, each.index, each.rule)):
        timeline = each.finding.timeline if room > 0 else "this page is full"
        drawings[each.anchor] = html.page_part("failure.html", run=timeline)
        room -= len(drawings[each.anchor])
    return drawings
