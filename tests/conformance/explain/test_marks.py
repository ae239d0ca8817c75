"""What a page shows in red is what the violation's message names, for every clause of every rule.

The page is drawn from the violation's fields. Here its message is parsed instead, and the browser
is asked for colours, so the two sides share nothing.
"""

import re
from importlib import import_module
from pathlib import Path

import pytest
from attrs import evolve

from stepcheck.explain import html
from stepcheck.explain.steps import read_run
from stepcheck.explain.timeline import lay_out
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Aborted, Ran, Stepped, Submitted
from tests.browser import opened
from tests.spec.rules import cases

GAUGES = {
    "token-budget/budget": "tokens",
    "token-budget/encoder": "encoded",
    "request-limit/limit": "seats",
    "cache-capacity/pool": "blocks",
    "cache-capacity/hidden": "blocks",
    "cache-capacity/free-blocks": "blocks",
    "cache-capacity/encoder": "encodings",
    "reclaim/blocks": "blocks",
    "window-release/blocks": "blocks",
    "exclusion-reason/token-budget": "tokens",
    "exclusion-reason/request-limit": "seats",
    "exclusion-reason/cache-capacity": "blocks",
}
READ_THE_PAGE = """sections => sections.map((section) => {
    const RED = "rgb(192, 28, 40)";
    const isRed = (each) => {
        const style = getComputedStyle(each);
        const isRinged = style.outlineStyle !== "none" && style.outlineColor === RED;
        return isRinged || style.backgroundColor === RED;
    };
    const red = (what) => [...section.querySelectorAll(what)].filter(isRed);
    const text = (each) => each.textContent.trim();
    const steps = [...section.querySelectorAll(".grid thead th")].map((head) => head.dataset);
    const seen = {
        caption: red(".marks span").map(text),
        labels: red(".grid tbody th span").map(
            (each) => [each.closest("tr").className, text(each)]),
        cells: red(".grid td").map((cell) => [
            cell.parentElement.className, text(cell.parentElement.cells[0]),
            Number(steps[cell.cellIndex].first), Number(steps[cell.cellIndex].last),
        ]),
        boxes: red(".blocks span").map(
            (box) => [text(box.closest(".shelf").firstChild), text(box.firstChild)]),
        lines: red(".detail th span, .detail p b").map(text),
        heads: red(".grid thead th").map((head) => Number(head.dataset.last)),
    };
    seen.others = red("*").length - Object.values(seen).flat().length;
    return seen;
})"""


def renamed(event):
    """The tests of the rules call a request `a`, which a message cannot tell from the article."""

    def anew(record):
        return evolve(record, request_id=f"@{record.request_id}")

    match event:
        case Submitted(request):
            return evolve(event, request=evolve(request, id=f"@{request.id}"))
        case Aborted():
            return anew(event)
        case Ran(batch):
            return evolve(event, batch=evolve(batch, rows=[*map(anew, batch.rows)]))
        case Stepped(step):
            excluded = {f"@{id}": why for id, why in step.excluded.items()}
            return Stepped(evolve(step, outputs=[*map(anew, step.outputs)], excluded=excluded))
    return event


@pytest.fixture(scope="module")
def runs():
    """Every illegal case in the tests of the rules."""
    for path in sorted(Path(cases.__file__).parent.glob("test_*.py")):
        import_module(f"{cases.__package__}.{path.stem}")
    heard, found = [], []
    start, feed = Checker.__init__, Checker.feed

    def starting(checker, *arguments):
        start(checker, *arguments)
        heard[:] = [arguments]

    def feeding(checker, event):
        heard.extend([event] * (not checker.over))
        feed(checker, event)

    for play in cases.ILLEGAL:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Checker, "__init__", starting)
            patch.setattr(Checker, "feed", feeding)
            code = play().violation.code
        arguments, events = heard[0], [*map(renamed, heard[1:])]
        checker = Checker(*arguments)
        for event in events:
            checker.feed(event)
        assert checker.violation.code == code
        found.append(read_run(arguments[0], arguments[2], events, checker.violation))
    assert {(run.violation.rule, run.violation.clause) for run in found} == cases.BROKEN
    return found


def named_by_the_message(run):
    violation, size = run.violation, run.config.block_size
    message = violation.message if violation.rule != "no-crash" else ""
    blocks = {int(each) for each in re.findall(r"\bblock (\d+)", message)}
    blocks |= {int(each) // size for each in re.findall(r"\bslot (\d+)", message)}
    by_slot = any(row.slots for _, row in run.last_rows)
    for table in re.findall(r"\[([\d, .]+)\] by", message):
        blocks |= {int(each) // (size if by_slot else 1) for each in re.findall(r"\d+", table)}
    without_addresses = re.sub(r"block \d+ of rank \d+|transfer \d+ \(.*?\)", "", message)
    ranks = {int(each) for each in re.findall(r"\brank (-?\d+)", without_addresses)}
    if "the ranks agreed" in message and not (ranks or "@" in message):
        ranks = set(range(run.config.ranks))
    items = re.findall(r"\bitem (\w+)|(?:\(|\+ )\d+ for (\w+)|encodes '(\w+)'", message)
    return {
        "requests": set(re.findall(r"@[\w-]+", message)),
        "blocks": blocks,
        "ranks": ranks,
        "items": {"".join(each) for each in items},
        "transfers": {int(each) for each in re.findall(r"\btransfer (\d+)", message)},
    }


def check(run, seen):
    violation, named = run.violation, named_by_the_message(run)
    is_a_ghost = "excluded, and was never submitted" in violation.message
    drawn = set() if is_a_ghost else named["requests"]
    gauges = {GAUGES[violation.code]} if violation.code in GAUGES and not is_a_ghost else set()
    ranks = {f"Rank {rank}" for rank in named["ranks"] if len(run.steps[-1].lanes) > 1}

    def rows(where, style):
        return {each[1] for each in seen[where] if each[0] == style}

    assert seen["others"] == 0
    assert seen["heads"] == [violation.step]
    assert {each.split()[1] for each in seen["caption"] if "@" in each} == named["requests"]
    assert set(seen["lines"]) <= drawn | ranks
    assert rows("labels", "lane") == ranks
    for where in ("labels", "cells"):
        assert rows(where, "request") == drawn
        assert {re.split("[ ,]", each)[0] for each in rows(where, "gauge")} == gauges
        transfers = {int(re.split("[ ,]", each)[1]) for each in rows(where, "transfer")}
        assert transfers == named["transfers"]
    kinds = [each for each in seen["cells"] if each[0] == "kind"]
    assert len(kinds) == (0 if gauges else len(named["ranks"] & {*run.steps[-1].lanes}))
    assert {int(box) for shelf, box in seen["boxes"] if shelf != "encodings"} == named["blocks"]
    assert {box for shelf, box in seen["boxes"] if shelf == "encodings"} == named["items"]
    moments = r"(@\w+) (?:wrote at|at|left at|missed|was ready to decode at) step (\d+)"
    for request, step in re.findall(moments, violation.message):
        cells = [each[2:] for each in seen["cells"] if each[1] == request]
        assert any(first <= int(step) <= last for first, last in cells)


def test_what_is_marked_is_what_the_violation_names(runs, tmp_path):
    body = "".join(
        f"<article>{html.page_part('failure.html', run=lay_out(run))}</article>" for run in runs
    )
    (path := tmp_path / "all.html").write_text(
        html.page("with_timelines.html").replace("</main>", f"{body}</main>")
    )
    with opened(path) as page:
        pictures = page.locator("article").evaluate_all(READ_THE_PAGE)
    wrong = []
    for run, seen in zip(runs, pictures, strict=True):
        try:
            check(run, seen)
        except AssertionError as error:
            wrong.append(f"{run.violation.code}: {run.violation.message}\n{error}")
    assert not wrong, "\n\n".join(wrong)


def test_a_request_that_starves_is_marked_for_all_of_its_wait(runs):
    for run in (each for each in runs if each.violation.rule == "bounded-wait"):
        [track] = (each for each in lay_out(run).bands[0].tracks if each.marked)
        waits = [cell for cell in track.cells if cell.style == "waiting"]
        assert len(waits) > 1
        assert [cell for cell in track.cells if cell.marked] == waits
