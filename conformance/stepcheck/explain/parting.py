"""The first step in which engines that play one scenario run different rows."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from attrs import frozen

from stepcheck.explain import words
from stepcheck.explain.records import Run, StepView

_MOST_NAMED = 6

_Row = tuple[str, int, int, int]
"""The request, the rank, the start and the number of tokens. Addresses are each engine's own."""


@frozen
class Parting:
    step: int
    requests: tuple[str, ...]
    """Those whose rows differ."""

    def is_in(self, each: StepView) -> bool:
        return each.first <= self.step <= each.last


def find_parting(runs: Sequence[Run]) -> Parting | None:
    """A violation ends its run, so nothing after the first one is compared."""
    end = min((run.violation.step for run in runs if run.violation), default=None)
    for step, batches in enumerate(zip_longest(*map(_rows, runs), fillvalue=frozenset())):
        if end is not None and step > end:
            break
        if differing := frozenset.union(*batches) - frozenset.intersection(*batches):
            return Parting(step, tuple(sorted({row[0] for row in differing}, key=str)))
    return None


def describe_parting(parting: Parting | None, runs: Sequence[Run]) -> str:
    if parting is None:
        is_cut_short = any(run.violation for run in runs)
        until = "until a rule is broken" if is_cut_short else "in every step"
        return f"The engines run the same rows {until}."
    names = ", ".join(map(words.name, parting.requests[:_MOST_NAMED]))
    more = ", ..." * (len(parting.requests) > _MOST_NAMED)
    noun = "requests" if parting.requests[1:] else "request"
    return f"The engines part at step {parting.step}, over the {noun} {names}{more}."


def _rows(run: Run) -> Iterator[frozenset[_Row]]:
    """For each step."""
    for each in run.steps:
        rows = frozenset(
            (part.request_id, lane.rank, span.row.start, len(span.row.tokens))
            for lane in each.lanes.values()
            for part in lane.parts.values()
            for span in part.spans
        )
        yield from [rows] * (each.last - each.first + 1)
