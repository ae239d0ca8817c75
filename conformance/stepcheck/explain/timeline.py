"""A run laid out for a page: bounded in size, and nothing but text and numbers, so it pickles.

It has a grid, made of `tracks`, and for each column of that the details of the step, with the
`shelves` of its memories. `marks` says what stands out in both.
"""

from collections.abc import Iterator, Mapping, Sequence

from attrs import frozen

from stepcheck.explain import words
from stepcheck.explain.marks import Marks
from stepcheck.explain.parting import Parting
from stepcheck.explain.records import Lane, Run, StepView
from stepcheck.explain.shelves import Shelf, Shelves
from stepcheck.explain.story import describe_addresses
from stepcheck.explain.tracks import Track, Tracks, style_of
from stepcheck_spec.records import Transfer

_MOST_REQUESTS = 60
_MOST_TRANSFERS = 12
_MOST_NOTES = 24
_MOST_MARKS = 24
_LONGEST_TEXT = 600
_CELLS_FOR_A_RANK = 10
"""What its gauges and its details add to a column, counted in cells."""


@frozen
class Line:
    """One request in one step."""

    label: str
    state: str
    style: str
    account: str
    addresses: str
    marked: bool


@frozen
class Slice:
    """One rank in one step."""

    usage: str
    notes: list[str]
    lines: list[Line]
    shelves: list[Shelf]
    marked: bool


@frozen
class Column:
    first: int
    last: int
    notes: list[str]
    violation: str
    is_the_parting: bool
    slices: dict[int, Slice]
    stores: list[Shelf]

    @property
    def steps(self) -> str:
        return words.steps(self.first, self.last)

    @property
    def heading(self) -> str:
        return words.heading(self.first, self.last)


@frozen
class Band:
    """One rank in all steps."""

    tracks: list[Track]
    marked: bool


@frozen
class Timeline:
    bands: dict[int, Band]
    columns: list[Column]
    marks: list[str]
    """All that is marked, in words."""
    omitted: list[str]

    @property
    def has_transfers(self) -> bool:
        tracks = (track for band in self.bands.values() for track in band.tracks)
        return any(track.style == "transfer" for track in tracks)


def lay_out(run: Run, most_cells: int = 12_000, parting: Parting | None = None) -> Timeline:
    """A run that is too large keeps its violation: the steps before it, and the requests in it."""
    ranks = sorted({rank for each in run.steps for rank in each.lanes})
    height = min(len(_requests(run.steps)), _MOST_REQUESTS) + _CELLS_FOR_A_RANK * len(ranks)
    room = max(most_cells // (height or 1), 1)
    at_the_end = bool(run.steps) and run.steps[-1].broken
    steps = run.steps[-room:] if at_the_end else run.steps[:room]
    marks, present, moving = Marks(run), _requests(steps), _transfers(steps, run)
    labels = words.labels([*present, *marks.requests])
    requests = {each: labels[each] for each in _chosen(present, run, marks)}
    numbers = sorted(moving, key=lambda each: (each in marks.transfers, each))[-_MOST_TRANSFERS:]
    transfers = {number: moving[number] for number in sorted(numbers)}
    bands = {
        rank: _band(Tracks(run.config, steps, rank, marks, parting), requests, transfers)
        for rank in ranks
    }
    details = _Details(run, marks, Shelves(run, marks, labels), requests, parting)
    omitted = []
    if steps and (len(run.steps) > len(steps) or steps[0].first):
        shown = words.heading(steps[0].first, steps[-1].last)
        omitted.append(f"This is only {shown}; stepcheck explain --steps shows the others.")
    for noun, some, every in (("requests", requests, present), ("transfers", transfers, moving)):
        if len(some) < len(every):
            omitted.append(f"{len(some)} of {len(every)} {noun} are shown.")
    return Timeline(bands, list(map(details.column, steps)), _caption(marks, labels), omitted)


def _requests(steps: Sequence[StepView]) -> list[str]:
    ids: dict[str, object] = {}
    for each in steps:
        ids |= dict.fromkeys(request.id for request in each.arrivals)
        for lane in each.lanes.values():
            ids |= lane.parts
    return list(ids)


def _transfers(steps: Sequence[StepView], run: Run) -> dict[int, Transfer]:
    """A bare message is left out, unless the violation names it."""
    named = run.violation.transfers if run.violation else ()
    return {
        number: flight.transfer
        for each in steps
        for number, flight in each.flights.items()
        if flight.transfer.blocks or flight.transfer.slots or number in named
    }


def _chosen(ids: list[str], run: Run, marks: Marks) -> list[str]:
    involved = set(run.violation.requests) if run.violation else set()
    by_interest = sorted(ids, key=lambda each: (each not in marks.requests, each not in involved))
    chosen = set(by_interest[:_MOST_REQUESTS])
    return [each for each in ids if each in chosen]


def _caption(marks: Marks, labels: Mapping[str, str]) -> list[str]:
    told = list(marks.in_words(labels))
    more = len(told) - _MOST_MARKS
    return told[:_MOST_MARKS] + [f"and {more} more"] * (more > 0)


def _band(tracks: Tracks, requests: Mapping[str, str], transfers: Mapping[int, Transfer]) -> Band:
    rank = tracks.rank
    here = {id for each in tracks.steps if rank in each.lanes for id in each.lanes[rank].parts}
    rows = [
        *tracks.gauges(),
        tracks.kinds(),
        *(tracks.request(id, label) for id, label in requests.items() if id in here),
        *(tracks.transfer(*pair) for pair in transfers.items() if _rank_of(pair[1]) == rank),
    ]
    return Band(rows, rank in tracks.marks.ranks)


def _rank_of(transfer: Transfer) -> int:
    """The one in whose band it is drawn."""
    return next((end for end in (transfer.destination, transfer.source) if isinstance(end, int)), 0)


@frozen
class _Details:
    run: Run
    marks: Marks
    shelves: Shelves
    requests: Mapping[str, str]
    """Those that are shown, with their labels."""
    parting: Parting | None

    def column(self, each: StepView) -> Column:
        notes = [*words.news(each, self.run), *(f"vote {words.vote(one)}" for one in each.votes)]
        return Column(
            each.first,
            each.last,
            [note[:_LONGEST_TEXT] for note in notes[:_MOST_NOTES]],
            words.violation(self.run)[:_LONGEST_TEXT] if each.broken else "",
            self.parting is not None and self.parting.is_in(each),
            {rank: self._slice(lane, each) for rank, lane in each.lanes.items()},
            self.shelves.of_stores(each),
        )

    def _slice(self, lane: Lane, each: StepView) -> Slice:
        notes = []
        if len(each.lanes) > 1:
            notes += [f"Entered: {calls}."] if (calls := words.calls(lane)) else []
            notes += [f"It takes as agreed: {agreed}."] if (agreed := words.agreed(lane)) else []
        if lane.copies:
            pairs = ", ".join(f"{source} to {destination}" for source, destination in lane.copies)
            notes.append(f"Copied first: block {pairs}.")
        shelves = self.shelves.of_rank(lane, each)
        if each.broken and self.marks.has_a_pool_of(lane.rank) and not shelves:
            notes.append("No row of this rank has named a block, so none can be shown.")
        return Slice(
            words.usage(lane, self.run.config)[:_LONGEST_TEXT],
            [note[:_LONGEST_TEXT] for note in notes],
            list(self._lines(lane, each)),
            shelves,
            each.broken and lane.rank in self.marks.ranks,
        )

    def _lines(self, lane: Lane, each: StepView) -> Iterator[Line]:
        for request_id, part in lane.parts.items():
            if request_id in self.requests:
                tables = (table for span in part.spans for table in describe_addresses(span.row))
                yield Line(
                    self.requests[request_id],
                    part.state.value,
                    style_of(part),
                    words.account(part, lane, each, self.run.config)[:_LONGEST_TEXT],
                    "; ".join(tables)[:_LONGEST_TEXT],
                    self.marks.has_part(request_id, each),
                )
