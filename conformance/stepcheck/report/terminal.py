"""The table of verdicts at the end of a run."""

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepcheck.files.errors import printable
from stepcheck.report.verdicts import Report, Verdict

_STYLES = {
    Verdict.PASS: "green",
    Verdict.FAIL: "bold red",
    Verdict.KNOWN: "yellow",
    Verdict.WAIVED: "yellow",
    Verdict.NOT_EXERCISED: "yellow",
    Verdict.NOT_APPLICABLE: "dim",
}


def render(report: Report, width: int, colour: bool) -> str:
    table = Table(box=None, pad_edge=False)
    table.add_column("rule", no_wrap=True)
    table.add_column("verdict", no_wrap=True)
    table.add_column("exercised", justify="right", no_wrap=True)
    table.add_column("", overflow="fold")
    for rule, result in report.rules.items():
        verdict = Text(result.verdict, _STYLES[result.verdict])
        table.add_row(rule, verdict, f"{result.exercised:,}", Text(printable(result.remark)))
    console = Console(
        width=width, force_terminal=colour, markup=False, highlight=False, emoji=False
    )
    with console.capture() as capture:
        console.print(table)
        place = printable(f"Report: {report.settings.folder / 'report.json'}")
        console.print("", *report.notes(), place, sep="\n", soft_wrap=True)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
