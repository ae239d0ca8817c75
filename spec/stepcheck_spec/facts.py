"""The terms in which the rules speak: events, read against what came before them.

A raw `Row` says "request a, position 7". A rule wants to know whether that is a prefill or a
decode, and whether the table has changed. The ledger works that out once, and hands every rule
these.
"""

from collections.abc import Sequence

from attrs import define, field

from stepcheck_spec.history import History
from stepcheck_spec.records import Batch, Kind, Request, Row, Sampled, Step


@define(eq=False)
class TrackedRequest:
    """One request from its submission on, whichever batches it is in."""

    id: str
    request: Request
    history: History
    serial: int
    """Its place in the order of submission."""
    submitted_at: int
    fits: bool
    full_blocks: int
    """Its full length, in blocks."""
    last: bool
    """It is the suite's last request, which looks for hidden leaks."""
    homes: tuple[int, ...]
    """The ranks on which it may run, and hold blocks."""
    stop_tokens: frozenset[int] = frozenset()
    """Any of these ends it."""
    furthest: int = 0
    """The end of its furthest row, drafts aside. It has started once this is above 0."""
    latest_end: int = 0
    """The same of its previous row. A row that starts before this has lost KV that it had."""
    last_row_at: int | None = None
    fresh_from: int | None = None
    """Where the tokens begin that its previous row was the first to sample."""
    table: tuple[int, ...] = ()
    """The blocks or slots of its previous row."""
    reach: int = 0
    """How far steady rows can take it: 0, or the end of its block table or of the model."""
    reported: int = 0
    aborted_at: int | None = None
    finished_at: int | None = None

    @property
    def ended(self) -> bool:
        return self.aborted_at is not None or self.finished_at is not None

    @property
    def prefilled(self) -> bool:
        return self.furthest >= len(self.request.prompt)

    def has_an_item_across(self, position: int) -> bool:
        """An engine need not give a hit that ends there."""
        return any(item.offset < position < item.end for item in self.request.media)

    @property
    def tokens_left(self) -> int:
        """How many more tokens the model must sample to reach `max_tokens`."""
        return len(self.request.prompt) + self.request.max_tokens - len(self.history.tokens)


@define(eq=False)
class CheckedRow:
    """A row that makes sense: it carries a submitted request's own tokens."""

    index: int
    """Its place in the batch."""
    row: Row
    tracked: TrackedRequest
    own_end: int
    """Where it ends, drafts aside."""
    end: int
    phase: Kind | None
    """Prefill, decode, or None for a row that may be either."""
    table: tuple[int, ...] | None
    """Its blocks or its slots, or None if addresses are hidden."""
    width: int
    """How many slots one entry of `table` names."""
    kept: int
    """How many leading entries of `table` are known to be those of the request's previous row."""
    steady: bool
    """It only feeds an open request its newest token, under the same block table, which has room.

    Nearly all rows of a long run are, and what held for the row before holds for such a one too.
    """


@define(eq=False)
class CheckedBatch:
    """A batch, with those of its rows that make sense."""

    batch: Batch
    rows: list[CheckedRow]
    novel: list[CheckedRow]
    """Those of the rows that are not steady."""
    starts: list[TrackedRequest]
    """The requests that get their first row."""
    tokens: int = 0
    prefill: CheckedRow | None = None
    """Its first prefill row."""
    decode: CheckedRow | None = None
    """Its first decode row."""
    results: Sequence[Sampled] = ()
    """The model's answers, by `CheckedRow.index`, once there are any."""


@define(eq=False)
class Report:
    """An output that says something, and what its request had reported before."""

    request_id: str
    tracked: TrackedRequest | None
    tokens: tuple[int, ...]
    finish: str | None
    offset: int = 0
    after_finish: bool = False
    foreign: int | None = None
    """The first position at which the token was not sampled for the request."""


@define(eq=False)
class CheckedStep:
    """A whole step."""

    routine: int
    """How many outputs were just a request's next token, with no stop token and no end near."""
    reports: list[Report]
    """The other outputs."""
    finishes: list[Report]
    """Those of the reports that have a finish."""
    quiet: bool
    """No rank ran a prefill row, and the engine was not held."""
    record: Step
    """All that the engine returned."""


@define(eq=False)
class Rank:
    """What one rank has been given, and what it has run in the current step."""

    index: int
    open: dict[str, TrackedRequest] = field(factory=dict)
    """The requests that have not ended, in the order of submission."""
    holders: dict[str, int] = field(factory=dict)
    """The requests that may hold blocks, each with its full length."""
    holder_blocks: int = 0
    """Their full lengths, added up."""
    batches: list[CheckedBatch] = field(factory=list)
    tokens: int = 0
    rows: int = 0
