"""`stepcheck explain`: a schedule step by step, with why each request did not run."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from stepcheck.cli.options import override_options
from stepcheck.engines.overrides import Override
from stepcheck.explain import html, markdown, terminal
from stepcheck.explain.parting import describe_parting, find_parting
from stepcheck.explain.run import Explanation, explain_on
from stepcheck.files.errors import InputError, printable
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import blaming
from stepcheck.files.outputs import EXPLANATION, check_outputs
from stepcheck.scenarios import scenario_file
from stepcheck_spec.scenario import Scenario


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@override_options
@click.option("--steps", default="0-", metavar="FIRST-LAST", help="Show only these steps.")
@click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown tables.")
@click.option("--html", "page", metavar="OUT", type=Path, help="Also write a page of timelines.")
def explain(
    file: Path,
    engines: tuple[str, ...],
    python: str | None,
    fit: bool | None,
    steps: str,
    as_markdown: bool,
    page: Path | None,
) -> None:
    """Play the scenario in FILE, and say who ran in each step and why the others did not."""
    first, last = _range(steps)
    scenario = scenario_file.load(file)
    check_outputs([(page, EXPLANATION)], file)
    overrides = [Override.named(label, Path.cwd(), python) for label in dict.fromkeys(engines)]
    may_fit = len(overrides) > 1 if fit is None else fit
    fitted = [(override, *_take(override, scenario, file, may_fit)) for override in overrides]
    told = [explain_on(*each) for each in fitted]
    for line in (_markdown if as_markdown else _text)(told, first, last):
        click.echo(line)
    if page:
        with blaming(page):
            write_atomically(page, html.explanations(file.name, scenario.note, told, first, last))
    sys.exit(any(each.run.violation for each in told))


def _range(steps: str) -> tuple[int, int | None]:
    if match := re.fullmatch(r"([0-9]{1,9})(-([0-9]{1,9})?)?", steps):
        first, last = int(match[1]), match[3] if match[2] else match[1]
        if last is None or first <= int(last):
            return first, None if last is None else int(last)
    raise InputError(f"--steps takes a step or a range, such as 7, 7-20 or 7-, and not {steps!r}")


def _take(
    override: Override, scenario: Scenario, file: Path, may_fit: bool
) -> tuple[Scenario, list[str]]:
    scenario = override.configure(scenario)
    if not may_fit and (objection := override.target.objection(scenario)):
        raise InputError(
            f"{override.label} cannot take {file} as it is: {objection} "
            "(--fit plays the nearest scenario that it can take)"
        )
    return override.fit(scenario)


def _text(told: list[Explanation], first: int, last: int | None) -> Iterator[str]:
    for each in told:
        yield from each.preface()
    yield ""
    if len(told) == 1:
        yield from terminal.down_the_page(told[0].run.between(first, last))
    else:
        yield terminal.side_by_side({each.label: each.run.between(first, last) for each in told})
        yield ""
        yield terminal.milestones({each.label: each.run for each in told})
        runs = [each.run for each in told]
        yield f"\n{describe_parting(find_parting(runs), runs)}"
    yield ""
    for each in told:
        yield each.verdict
        if each.run.violation and (traceback := each.run.violation.traceback):
            yield printable(traceback.rstrip())


def _markdown(told: list[Explanation], first: int, last: int | None) -> Iterator[str]:
    for each in told:
        yield from (f"{markdown.escape(line)}\n" for line in each.preface())
        yield f"{markdown.table(each.run.between(first, last))}\n"
        yield f"{markdown.escape(each.verdict)}\n"
