"""The rows of a timeline's grid: a rank's limits, its step type, its transfers and its requests."""

from collections.abc import Callable, Iterator, Sequence

from attrs import frozen

from stepcheck.explain import words
from stepcheck.explain.marks import Marks
from stepcheck.explain.parting import Parting
from stepcheck.explain.records import Fill, Lane, Part, Passage, State, StepView, pool_sizes
from stepcheck_spec.features.transfers.notices import route
from stepcheck_spec.pools import SHARED
from stepcheck_spec.records import Config, Finish, Transfer

_MOST_BATCHES = 3
_STATES = {State.WAITING: "\N{MIDDLE DOT}", State.PREEMPTED: "X", State.IN_FLIGHT: "~"}
_PASSAGES = {
    Passage.UNDER_WAY: "\N{RIGHTWARDS ARROW}",
    Passage.ARRIVED: "\N{CHECK MARK}",
    Passage.FAILED: "lost",
}


@frozen
class Cell:
    text: str = ""
    style: str = ""
    """Its CSS classes."""
    marked: bool = False
    percent: int | None = None
    """How full a limit is."""


@frozen
class Track:
    style: str
    """`gauge`, `kind`, `transfer` or `request`."""
    label: str
    cells: list[Cell]
    marked: bool = False
    title: str = ""
    """What a label that is cut short stands for."""


@frozen
class Tracks:
    """Those of one rank."""

    config: Config
    steps: Sequence[StepView]
    rank: int
    marks: Marks
    parting: Parting | None

    def gauges(self) -> Iterator[Track]:
        config = self.config
        yield self._gauge("tokens", "max_batch_tokens", lambda lane: Fill(lane.most_tokens))
        yield self._gauge("seats", "max_batch_requests", lambda lane: Fill(lane.most_rows))
        yield from map(self._pool, pool_sizes(config))
        if config.encoder_budget:
            yield self._gauge("encoded", "encoder_budget", lambda lane: Fill(lane.most_encoded))
        if config.encoder_cache:
            yield self._gauge(
                "encodings held", "encoder_cache", lambda lane: Fill(sum(lane.encodings.values()))
            )

    def kinds(self) -> Track:
        def cell(each: StepView, lane: Lane) -> Cell:
            if self.marks.has_batch(self.rank, each):
                return Cell(words.kind(lane, plainly=True), marked=True)
            kinds = (words.name(ran.kind or "-") for ran in lane.batches[:_MOST_BATCHES])
            return Cell("".join(kind[0].upper() for kind in kinds))

        return Track("kind", "step type", self._cells(cell))

    def transfer(self, number: int, transfer: Transfer) -> Track:
        marked = number in self.marks.transfers

        def cell(each: StepView, lane: Lane) -> Cell:
            flight = each.flights.get(number)
            return Cell(_PASSAGES[flight.passage], "moving", marked) if flight else Cell()

        label = f"transfer {number}, {words.name(route(transfer))}"
        return Track("transfer", label, self._cells(cell), marked)

    def request(self, request_id: str, label: str) -> Track:
        def cell(each: StepView, lane: Lane) -> Cell:
            if not (part := lane.parts.get(request_id)):
                return Cell()
            parting = self.parting
            differs = parting and parting.is_in(each) and request_id in parting.requests
            style = style_of(part) + " ends" * bool(part.finish) + " differs" * bool(differs)
            return Cell(_sign(part), style, self.marks.has_part(request_id, each))

        marked = request_id in self.marks.requests
        return Track("request", label, self._cells(cell), marked, words.name(request_id))

    def _pool(self, pool: int) -> Track:
        label = "blocks in use" if pool == SHARED else f"blocks of cache {pool}"
        return self._gauge(label, "num_blocks", lambda lane: lane.pools.get(pool), pool)

    def _gauge(
        self, label: str, setting: str, read: Callable[[Lane], Fill | None], pool: int = SHARED
    ) -> Track:
        limit = getattr(self.config if pool == SHARED else self.config.caches[pool], setting)
        is_named = self.marks.has_limit(setting, self.rank, pool)

        def cell(each: StepView, lane: Lane) -> Cell:
            marked = is_named and self.marks.is_step_of_limit(each)
            if (fill := read(lane)) is None:
                return Cell("?", "faint", marked)
            text = "\N{GREATER-THAN OR EQUAL TO}" * (not fill.exact) + str(fill.used)
            return Cell(text, "", marked, min(max(100 * fill.used // limit, 0), 100))

        return Track("gauge", f"{label}, of {limit}", self._cells(cell), is_named)

    def _cells(self, cell: Callable[[StepView, Lane], Cell]) -> list[Cell]:
        return [
            cell(each, each.lanes[self.rank]) if self.rank in each.lanes else Cell()
            for each in self.steps
        ]


def style_of(part: Part) -> str:
    return part.state.replace(" ", "-")


def _sign(part: Part) -> str:
    if not part.spans:
        return _STATES.get(part.state) or ("A" if part.finish == Finish.ABORTED else "E")
    tokens = sum(len(span.row.tokens) for span in part.spans)
    is_lone_decode = part.state is State.DECODE and tokens == 1
    return part.state[0].upper() + ("" if is_lone_decode else str(tokens))
