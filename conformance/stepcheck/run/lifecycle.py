"""Whether a request has started, gone on, or been preempted, as far as its rows show.

No event says "preempted". An engine just leaves a request out, and some steps later gives it a row
that begins before the end of the last one. The coverage signal, the stories and the timeline all
need that inference, and take it from here. It is made in hindsight and can be wrong about the
engine's motive, so the ledger that judges a run does not use it.
"""

from enum import Enum, auto

from attrs import define

from stepcheck_spec.records import Row, Sampled


class Move(Enum):
    """How a row relates to the one before it."""

    STARTED = auto()
    """It is the first. If it does not begin at 0, that is a prefix hit."""
    WENT_ON = auto()
    WENT_BACK = auto()
    """The request has lost KV that it had: it was preempted, or the cache was reset."""
    SKIPPED_AHEAD = auto()
    """It takes positions that it never computed to be cached."""


@define
class Lifecycle:
    """One request's way through its positions."""

    started: bool = False
    own_end: int = 0
    """Where its latest row ended, drafts aside."""
    computed: int = 0
    """The same, with the drafts that the model accepted. The next row would begin here."""
    furthest: int = 0
    """The furthest `own_end` that it has had."""

    def move(self, row: Row) -> Move:
        """What a row would be, if it came next."""
        if not self.started:
            return Move.STARTED
        if row.start < self.own_end:
            return Move.WENT_BACK
        return Move.SKIPPED_AHEAD if row.start > self.computed else Move.WENT_ON

    def advance(self, row: Row, result: Sampled) -> None:
        self.started = True
        self.own_end = row.start + len(row.tokens) - row.num_drafts
        self.computed = self.own_end + max(len(result.tokens) - 1, 0)
        self.furthest = max(self.furthest, self.own_end)
