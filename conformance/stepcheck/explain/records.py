"""What happened in each step of a run. Every renderer reads these records, and no events."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

from attrs import define, evolve, field, frozen

from stepcheck_spec.pools import SHARED, Pools
from stepcheck_spec.records import Agreed, Config, Exclusion, Request, Row, Transfer, Vote
from stepcheck_spec.rules.base import Violation


class State(StrEnum):
    """What a request did in a step."""

    PREFILL = "prefill"
    DECODE = "decode"
    WAITING = "waiting"
    PREEMPTED = "preempted"
    IN_FLIGHT = "in flight"
    ENDED = "ended"
    """It was aborted before the step, or refused in it."""


@frozen
class Span:
    """A row, read against the earlier rows of its request."""

    row: Row
    phase: State
    prompt: int | None
    """The length of the prompt, or None if nobody submitted the request."""
    skipped: int = 0
    """The positions before it that the request's earlier rows did not leave computed."""
    again: bool = False
    """It starts at a position that the request has computed before."""


@define
class Part:
    """One request in one step."""

    request_id: str
    state: State
    spans: list[Span] = field(factory=list)
    stated: Exclusion | None = None
    """The engine's own reason for giving it no row."""
    proven: tuple[Exclusion, ...] = ()
    """The limits that would have kept it out of the batch that ran, whatever the engine thought."""
    loss: str = ""
    """How the events show that it has lost its KV."""
    previous: Row | None = None
    """For a request that has started and has no row now, its latest one."""
    emitted: int = 0
    """The tokens that its client received."""
    finish: str | None = None


@frozen
class BatchView:
    """One batch."""

    kind: str | None
    """As the engine states it, or else as its rows suggest. None for a bare placeholder."""
    stated: bool
    tokens: int
    rows: int
    slots: int
    """What its rows take of the pool, if they share nothing."""
    encoded: int
    """The sizes of the items that it encodes."""
    agreed: Mapping[str, Agreed]


class Fill(NamedTuple):
    """How much of a limit is taken."""

    used: int
    exact: bool = True
    """If not, it is a lower bound: the blocks that rows name, for want of the engine's count."""


def pool_sizes(config: Config) -> Mapping[int, int]:
    """The config's own pool is `SHARED`, and any other is known by the place of its cache."""
    return Pools(config).sizes or {SHARED: config.num_blocks}


class Passage(StrEnum):
    UNDER_WAY = "under way"
    ARRIVED = "arrived"
    FAILED = "failed"


@frozen
class Flight:
    """One transfer in one step."""

    transfer: Transfer
    passage: Passage = Passage.UNDER_WAY


@define
class Lane:
    """One rank in one step."""

    rank: int
    batches: list[BatchView] = field(factory=list)
    parts: dict[str, Part] = field(factory=dict)
    calls: list[str | None] = field(factory=list)
    """The collectives that it entered, in order, with None for each forward pass."""
    copies: list[tuple[int, int]] = field(factory=list)
    pools: dict[int, Fill] = field(factory=dict)
    """The blocks in use after the step, in each pool of which anything is known."""
    encodes: list[str] = field(factory=list)
    drops: list[str] = field(factory=list)
    encodings: dict[str, int] = field(factory=dict)
    """The items whose encodings it holds after the step, with their sizes."""

    @property
    def most_tokens(self) -> int:
        return max((each.tokens for each in self.batches), default=0)

    @property
    def most_rows(self) -> int:
        return max((each.rows for each in self.batches), default=0)

    @property
    def most_encoded(self) -> int:
        return max((each.encoded for each in self.batches), default=0)

    @property
    def sitting_out(self) -> int:
        """The requests that have started, and have no row, but may well hold a seat."""
        holding = State.WAITING, State.IN_FLIGHT
        return sum(bool(part.previous) and part.state in holding for part in self.parts.values())


@define
class StepView:
    """One step, with what came just before it; or a stretch of steps in which nothing changed."""

    first: int = field(eq=False)
    last: int = field(eq=False)
    lanes: dict[int, Lane]
    arrivals: list[Request] = field(factory=list)
    news: list[str] = field(factory=list)
    """What the features say of the actions before it, and of the step itself."""
    votes: tuple[Vote, ...] = ()
    flights: dict[int, Flight] = field(factory=dict)
    """By number."""
    complete: bool = False
    """The engine returned from the step, within the part of the run that was recorded."""
    broken: bool = False
    """The run's violation happened here."""

    @property
    def idle(self) -> bool:
        busy = any(lane.parts or lane.copies for lane in self.lanes.values())
        return not (busy or self.broken or self.news)


@frozen
class Run:
    """One scenario on one engine."""

    config: Config
    steps: list[StepView]
    probes: frozenset[str]
    """The ids of the suite's last requests, which no scenario lists."""
    violation: Violation | None
    last_rows: tuple[tuple[int, Row], ...]
    """Each request's last row on each of its ranks, with that rank, from the oldest."""

    def between(self, first: int, last: int | None) -> "Run":
        end = last if last is not None else max((each.last for each in self.steps), default=0)
        steps = [
            evolve(each, first=max(each.first, first), last=min(each.last, end))
            for each in self.steps
            if each.last >= first and each.first <= end
        ]
        return evolve(self, steps=steps)

    def milestones(self) -> Mapping[str, "Milestones"]:
        found: dict[str, Milestones] = {}
        for each in self.steps:
            found |= {request.id: Milestones() for request in each.arrivals}
            for part in (part for lane in each.lanes.values() for part in lane.parts.values()):
                marks = found.get(part.request_id)
                if marks and part.emitted and marks.first_token is None:
                    marks.first_token = each.first
                if marks and part.finish and marks.finish is None:
                    marks.end, marks.finish = each.first, part.finish
        return found


@define
class Milestones:
    """The steps that a request's client cares about."""

    first_token: int | None = None
    end: int | None = None
    finish: str | None = None
