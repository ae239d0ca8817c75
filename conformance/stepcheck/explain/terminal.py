"""Steps as plain text: one run down the page, or several side by side."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from stepcheck.explain import words
from stepcheck.explain.records import Run, State, StepView

_STATE_WIDTH = max(map(len, State))
_NARROWEST_COLUMN = 36


def down_the_page(run: Run) -> Iterator[str]:
    for each in run.steps:
        yield words.heading(each.first, each.last)
        yield from (f"  {line}" for line in _lines(each, run, aligned=True))


def side_by_side(runs: Mapping[str, Run]) -> str:
    table = _table("step", list(runs), show_lines=True)
    steps = [each for run in runs.values() for each in run.steps]
    edges = sorted({edge for each in steps for edge in (each.first, each.last + 1)})
    starts = [{each.first: each for each in run.steps} for run in runs.values()]
    current: Sequence[StepView | None] = [None] * len(runs)
    for first, end in pairwise(edges):
        current = [start.get(first, now) for start, now in zip(starts, current, strict=True)]
        cells = [
            _hanging(_lines(each, run, aligned=False)) if each and first <= each.last else ""
            for each, run in zip(current, runs.values(), strict=True)
        ]
        table.add_row(words.steps(first, end - 1), *cells)
    return _render(table)


def milestones(runs: Mapping[str, Run]) -> str:
    """When each client heard from each engine."""
    table = _table("request", list(runs), show_lines=False)
    for request_id, cells in words.milestones(list(runs.values())):
        table.add_row(words.name(request_id), *cells)
    return _render(table)


def figures(labels: list[str], rows: Mapping[str, list[str]]) -> str:
    table = Table(box=box.MINIMAL, show_edge=False)
    table.add_column(no_wrap=True)
    for label in labels:
        table.add_column(Text(words.name(label)), overflow="fold", justify="right")
    for label, cells in rows.items():
        table.add_row(label, *cells)
    return _render(table)


def _lines(each: StepView, run: Run, aligned: bool) -> Iterator[str]:
    config, several = run.config, len(each.lanes) > 1
    if each.idle:
        pools = " and ".join(words.blocks(lane, config) for lane in each.lanes.values())
        yield f"idle: blocks {pools}"
        return
    yield from words.news(each, run)
    yield from (f"vote {words.vote(vote)}" for vote in each.votes)
    ids = {id: words.name(id) for lane in each.lanes.values() for id in lane.parts}
    width = max(map(cell_len, ids.values()), default=0)
    for lane in each.lanes.values():
        yield f"rank {lane.rank}, " * several + words.usage(lane, config)
        if several and (each.broken or not each.votes) and (calls := words.calls(lane)):
            yield f"  entered: {calls}"
        for id, part in lane.parts.items():
            account = words.account(part, lane, each, config)
            if aligned:
                yield f"  {set_cell_size(ids[id], width)}  {part.state:{_STATE_WIDTH}}  {account}"
            else:
                yield f"  {ids[id]} {part.state}, {account}"
    if each.broken:
        yield f"!! {words.violation(run)}"


def _hanging(lines: Iterator[str]) -> RenderableType:
    """A request's line keeps its indent when it is wrapped."""
    cell = Table.grid()
    cell.add_column(overflow="fold")
    for line in lines:
        entry = Table.grid()
        entry.add_column(no_wrap=True)
        entry.add_column(overflow="fold")
        entry.add_row("- " * line.startswith(" "), Text(line.lstrip()))
        cell.add_row(entry)
    return cell


def _table(first: str, labels: list[str], show_lines: bool) -> Table:
    table = Table(box=box.MINIMAL, show_edge=False, show_lines=show_lines, expand=True)
    table.add_column(first, no_wrap=True)
    for label in labels:
        table.add_column(Text(words.name(label)), overflow="fold", ratio=1)
    return table


def _render(table: Table) -> str:
    console = Console(markup=False, highlight=False, emoji=False, color_system=None)
    console.width = max(console.width, 10 + _NARROWEST_COLUMN * (len(table.columns) - 1))
    with console.capture() as capture:
        console.print(table)
    return "\n".join(line.rstrip() for line in capture.get().splitlines())
