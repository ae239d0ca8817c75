"""Steps as a Markdown table, with a line for each step and rank."""

import re
from collections.abc import Iterable

from stepcheck.explain import words
from stepcheck.explain.records import Lane, Run, State, StepView


def table(run: Run) -> str:
    """A column that would be empty is left out."""
    lines = [_line(each, lane, run) for each in run.steps for lane in each.lanes.values()]
    if not lines:
        return ""
    columns = [column for column in lines[0] if any(line[column] for line in lines)]
    rows = [columns, ["---"] * len(columns), *([line[key] for key in columns] for line in lines)]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def escape(text: str) -> str:
    """Nothing in it is markup."""
    return re.sub(r"([\\`*_\[\]<>|~&#$@!])", r"\\\1", text)


def _line(each: StepView, lane: Lane, run: Run) -> dict[str, str]:
    config, leads = run.config, lane.rank == 0
    ran, left_out, ended = [], [], []
    for part in lane.parts.values():
        who, what = (
            f"**{escape(words.name(part.request_id))}**",
            words.activity(part, lane, each, config),
        )
        if part.spans:
            ran.append(f"{who} {part.state}: {escape(what)}")
        elif part.state is not State.ENDED:
            left_out.append(f"{who} {escape(what)}")
        if part.finish:
            ended.append(f"{who} {escape(words.name(part.finish))}")
    return {
        "Step": words.steps(each.first, each.last) * leads,
        "Votes": _cell(map(words.vote, each.votes)) * leads,
        "Rank": str(lane.rank) * (len(each.lanes) > 1),
        "Type": "idle" if each.idle else escape(words.kind(lane)),
        "Tokens": words.tokens(lane, config),
        "Seats": words.seats(lane, config),
        "Blocks": words.blocks(lane, config),
        "Ran": "<br>".join(ran),
        "Left out": "<br>".join(left_out),
        "Ended": "<br>".join(ended),
        "Broken": escape(words.violation(run)) * (each.broken and leads),
    }


def _cell(lines: Iterable[str]) -> str:
    return "<br>".join(map(escape, lines))
