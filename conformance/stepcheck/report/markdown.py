"""summary.md: the verdicts and the new failures, for a CI job's page."""

from stepcheck.explain.markdown import escape
from stepcheck.files.errors import printable
from stepcheck.files.fences import fenced
from stepcheck.report.headline import headline
from stepcheck.report.verdicts import Report, Verdict


def render(report: Report) -> str:
    failures = report.failures()
    lines = [f"## stepcheck: {_text(report.results.engine)} {headline(report)}", ""]
    for name, failure in failures.items():
        lines += [f"### {name}", "", fenced("text", failure), ""]
    lines += ["| Rule | Verdict | Exercised | Remark |", "|---|---|---:|---|"]
    for rule, result in report.rules.items():
        if result.verdict is not Verdict.NOT_APPLICABLE:
            verdict = f"**{result.verdict}**" if result.failure else result.verdict
            lines.append(f"| {rule} | {verdict} | {result.exercised:,} | {_text(result.remark)} |")
    return "\n".join([*lines, "", *(f"- {_text(note)}" for note in report.notes()), ""])


def _text(text: str) -> str:
    """One line, in which nothing is markup."""
    return escape(printable(" ".join(text.split())))
