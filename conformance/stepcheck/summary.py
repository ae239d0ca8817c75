"""The table of verdicts at the end of a run."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepcheck import real_model
from stepcheck.errors import printable
from stepcheck.report import Report, Verdict

_STYLES = {
    Verdict.PASS: "green",
    Verdict.FAIL: "bold red",
    Verdict.KNOWN: "yellow",
    Verdict.WAIVED: "yellow",
    Verdict.NOT_EXERCISED: "yellow",
    Verdict.NOT_APPLICABLE: "dim",
}


def render(report: Report, width: int, colour: bool) -> str:
    tally, profile = report.evidence.tally, report.evidence.profile
    table = Table(box=None, pad_edge=False)
    table.add_column("rule", no_wrap=True)
    table.add_column("verdict", no_wrap=True)
    table.add_column("exercised", justify="right", no_wrap=True)
    table.add_column("", overflow="fold")
    for rule, result in report.rules.items():
        verdict = Text(result.verdict, _STYLES[result.verdict])
        table.add_row(rule, verdict, f"{result.exercised:,}", Text(printable(result.remark)))
    ranges = [
        f"{name} {int(least)}" + (f"..{int(most)}" if most != least else "")
        for name, (least, most) in tally.ranges.items()
    ]
    console = Console(
        width=width, force_terminal=colour, markup=False, highlight=False, emoji=False
    )
    with console.capture() as capture:
        console.print(table)
        console.print(f"\nFeatures: {', '.join(sorted(profile.features)) or 'none'}.")
        console.print(f"Searched, after fit: {', '.join(ranges)}.")
        if scope := tally.exhausted:
            outcome = f"{scope.conforming:,} of {scope.scenarios:,} conform"
            console.print(f"Played every scenario within these bounds ({outcome}): {scope.bounds}.")
        if report.settings.model:
            console.print(real_model.describe(tally.compared, tally.uncompared))
        console.print(
            f"{tally.scenarios:,} scenarios, {tally.steps:,} steps, seed {report.settings.seed}. "
            f"Report: {printable(str(report.settings.folder / 'report.json'))}",
            soft_wrap=True,
        )
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
