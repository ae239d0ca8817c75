"""Names the scheduler situations that a run reaches, from its events alone.

This is the search's coverage signal. Unlike line coverage it works for any engine, and it tells
apart what bugs tell apart: not "preempted", but "preempted in flight, then resumed on a hit".
"""

from enum import IntEnum, auto
from typing import TypeAlias

from attrs import define

from stepcheck.runner import Observer
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Aborted, CacheReset, Event, Ran, Stepped, Submitted
from stepcheck_spec.facts import Life, Rank
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Batch, Config, Request, Row, Sampled, Step


class Twist(IntEnum):
    """A turn in the life of a request. Going on as before is none."""

    ARRIVED = auto()
    WAITED = auto()
    STARTED = auto()
    STARTED_ON_A_HIT = auto()
    STARTED_ON_A_FULL_HIT = auto()
    PARTIAL_CHUNK = auto()
    CROWDED_OUT = auto()
    """It missed a step whose budget or seats ran out. A dropped one missed it for another cause."""
    DROPPED_MID_PREFILL = auto()
    DROPPED_DECODING = auto()
    DROPPED_IN_FLIGHT = auto()
    PARTIAL_CHUNK_AHEAD_OF_OTHERS = auto()
    OUTRANKED = auto()
    PREEMPTED_MID_PREFILL = auto()
    """This shows only when the request resumes, and is then dated back to when it was dropped."""
    PREEMPTED_DECODING = auto()
    RETURNED = auto()
    RESUMED = auto()
    RESUMED_ON_A_HIT = auto()
    RESUMED_FURTHER_ON = auto()
    RAN_AHEAD = auto()
    DRAFTS_ACCEPTED = auto()
    DRAFTS_REJECTED_OVER_AN_EDGE = auto()
    DRAFTS_TRIMMED = auto()
    DRAFTS_AFTER_A_PREFILL = auto()
    REACHED_MODEL_LENGTH = auto()
    RAN_AFTER_ITS_END = auto()
    ABORTED = auto()
    ABORTED_MID_PREFILL = auto()
    ABORTED_IN_FLIGHT = auto()
    STOPPED = auto()
    STOPPED_WITHIN_DRAFTS = auto()
    REACHED_MAX_TOKENS = auto()
    REFUSED = auto()
    OUTLIVED_A_RESET = auto()
    OUTLIVED_A_REFUSED_RESET = auto()


LEAVING_BLOCKS = frozenset(
    {
        Twist.PREEMPTED_MID_PREFILL,
        Twist.PREEMPTED_DECODING,
        Twist.ABORTED_MID_PREFILL,
        Twist.ABORTED_IN_FLIGHT,
        Twist.STOPPED_WITHIN_DRAFTS,
        Twist.RAN_AFTER_ITS_END,
        Twist.REACHED_MAX_TOKENS,
    }
)
"""A request gives up its blocks, which may leave them wrongly cached."""

Situation: TypeAlias = tuple[int, int]
"""A twist, and a hash of its circumstances. Made of ints, it is the same in every process."""

Moment: TypeAlias = tuple[int, str, int, int]
"""Where a run was fragile: a step, a request's id, and that step's tokens and blocks."""


@define
class _Track:
    end: int = 0
    """Where its next row would start if nothing happened."""
    dropped: bool = False
    recent: tuple[int, int] = (0, 0)
    """Its last two twists."""


class Situations(Observer):
    """Notes the first moment at which a run reaches each situation."""

    def __init__(self, config: Config) -> None:
        self.reached: dict[Situation, Moment] = {}
        self.twists: set[int] = set()
        """Those of a step that a violation cut short too."""
        self._config = config
        switches = config.chunked_prefill, config.prefix_cache, config.priority
        self._switches = hash((*switches, min(config.overlap, 2), config.draft_tokens > 0))
        self._tracks: dict[str, _Track] = {}
        self._now: dict[int, str] = {}
        """The twists of the current step, each with a request that had it."""
        self._pending: list[tuple[str, int, tuple[int, ...]]] = []
        self._step = self._reset_at = 0

    def saw(self, event: Event, checker: Checker) -> None:
        ledger = checker.ledger
        match event:
            case Ran(batch, results):
                self._batch(batch, results, ledger)
            case Stepped(step):
                self._close(step, ledger)
            case Submitted(request, last=False):
                self._tracks[request.id] = _Track()
                self._note(request.id, Twist.ARRIVED)
                if self._config.priority:
                    self._outrank(request, ledger)
            case Aborted(name):
                self._note(name, self._abort(ledger.lives[name]))
            case CacheReset(voided):
                self._reset_at = self._step if voided else self._reset_at
                twist = Twist.OUTLIVED_A_RESET if voided else Twist.OUTLIVED_A_REFUSED_RESET
                for name in ledger.open:
                    self._note(name, twist)

    def _batch(self, batch: Batch, results: tuple[Sampled, ...], ledger: Ledger) -> None:
        for row, sampled in zip(batch.rows, results, strict=True):
            if track := self._tracks.get(row.request_id):
                life = ledger.lives[row.request_id]
                self._row(row, len(sampled.tokens) - 1, track, life)
                if track.end < len(life.history.tokens):
                    ahead = row is not batch.rows[-1]
                    twist = Twist.PARTIAL_CHUNK_AHEAD_OF_OTHERS if ahead else Twist.PARTIAL_CHUNK
                    self._note(life.id, twist, track.end)

    def _row(self, row: Row, accepted: int, track: _Track, life: Life) -> None:
        name, start, end = life.id, row.start, row.start + len(row.tokens)
        own_end, known = end - row.num_drafts, len(life.history.tokens)
        if life.ended:
            self._note(name, Twist.RAN_AFTER_ITS_END)
        elif not life.furthest:
            hit = Twist.STARTED_ON_A_FULL_HIT if start + 1 >= known else Twist.STARTED_ON_A_HIT
            self._note(name, hit if start else Twist.STARTED, known)
        elif start != track.end:
            if start < track.end:
                self._note_preemption(life, track)
            hit = Twist.RESUMED_FURTHER_ON if start > track.end else Twist.RESUMED_ON_A_HIT
            self._note(name, hit if start else Twist.RESUMED, known)
        elif track.dropped:
            self._note(name, Twist.RETURNED)
        elif own_end > life.history.settled:
            self._note(name, Twist.RAN_AHEAD)
        if row.num_drafts:
            self._drafts(row, accepted, life)
        if end >= self._config.max_model_len - 1:
            self._note(name, Twist.REACHED_MODEL_LENGTH)
        track.end, track.dropped = own_end + accepted, False

    def _drafts(self, row: Row, accepted: int, life: Life) -> None:
        size, last = self._config.block_size, row.start + len(row.tokens) - 1
        if row.start < len(life.request.prompt):
            self._note(life.id, Twist.DRAFTS_AFTER_A_PREFILL)
        elif (last - row.num_drafts + accepted) // size < last // size:
            self._note(life.id, Twist.DRAFTS_REJECTED_OVER_AN_EDGE)
        elif row.num_drafts < self._config.draft_tokens:
            self._note(life.id, Twist.DRAFTS_TRIMMED)
        elif accepted:
            self._note(life.id, Twist.DRAFTS_ACCEPTED)

    def _close(self, step: Step, ledger: Ledger) -> None:
        for output in step.outputs:
            if output.finish and output.request_id in ledger.open:
                self._finish(ledger.open[output.request_id], output.finish, len(output.tokens))
        for name, life in ledger.open.items():
            track = self._tracks.get(name)
            if track and not track.dropped and life.last_row_at != self._step:
                track.dropped = True
                self._note(name, self._absence(life, track, ledger.ranks[life.request.rank]))
        if self._now:
            self._note_coincidences(step, ledger)
            self._file(ledger)
        self._step += 1

    def _finish(self, life: Life, finish: str, tokens: int) -> None:
        if life.last:
            return
        if finish == "stop":
            beyond = life.history.settled + tokens < len(life.history.tokens)
            self._note(life.id, Twist.STOPPED_WITHIN_DRAFTS if beyond else Twist.STOPPED)
        else:
            self._note(life.id, Twist.REACHED_MAX_TOKENS if life.fits else Twist.REFUSED)
        self._tracks[life.id].dropped = True

    def _absence(self, life: Life, track: _Track, rank: Rank) -> Twist:
        if not life.furthest:
            return Twist.WAITED
        config = self._config
        if rank.tokens >= config.max_batch_tokens or rank.rows >= config.max_batch_requests:
            return Twist.CROWDED_OUT
        if track.end < len(life.history.tokens) - 1:
            return Twist.DROPPED_MID_PREFILL
        return Twist.DROPPED_IN_FLIGHT if self._in_flight(life) else Twist.DROPPED_DECODING

    def _abort(self, life: Life) -> Twist:
        if self._in_flight(life):
            return Twist.ABORTED_IN_FLIGHT
        return Twist.ABORTED_MID_PREFILL if life.furthest and not life.prefilled else Twist.ABORTED

    def _note_preemption(self, life: Life, track: _Track) -> None:
        """It went back. Unless a reset was the cause, it was preempted after its previous row."""
        if life.last_row_at is None or life.last_row_at < self._reset_at:
            return
        prefilling = track.end < len(life.history.tokens) - 1
        twist = Twist.PREEMPTED_MID_PREFILL if prefilling else Twist.PREEMPTED_DECODING
        config = self._config
        moment = life.last_row_at + 1, life.id, config.max_batch_tokens, config.num_blocks
        self.reached.setdefault((int(twist), hash((track.recent, self._switches))), moment)

    def _in_flight(self, life: Life) -> bool:
        return len(life.history.tokens) > life.history.settled

    def _outrank(self, request: Request, ledger: Ledger) -> None:
        for name, life in ledger.ranks[request.rank].open.items():
            if life.furthest and life.request.priority > request.priority:
                self._note(name, Twist.OUTRANKED)

    def _note(self, name: str, twist: int, position: int | None = None) -> None:
        track, twist = self._tracks[name], int(twist)
        earlier, previous = track.recent
        if twist == previous:
            return
        track.recent = previous, twist
        self._now[twist] = name
        self.twists.add(twist)
        self._pending += (
            (name, twist, (0, earlier, previous)),
            (name, twist, (1, previous, self._switches)),
        )
        if position is not None:
            size = self._config.block_size
            self._pending.append((name, twist, (2, previous, position % size == 0, size > 1)))

    def _note_coincidences(self, step: Step, ledger: Ledger) -> None:
        """Twists that fell in one step, and which limits were reached in it."""
        config, ranks = self._config, ledger.ranks
        limits = (
            any(rank.tokens >= config.max_batch_tokens for rank in ranks),
            any(rank.rows >= config.max_batch_requests for rank in ranks),
            0 in (step.free_blocks or ()),
            any(not rank.rows for rank in ranks),
            config.ranks > 1,
        )
        for twist, name in self._now.items():
            self._pending.append((name, twist, (3, *limits)))
            others = (other for other, whose in self._now.items() if whose != name)
            self._pending += [(name, twist, (4, other)) for other in others]
        self._now.clear()

    def _file(self, ledger: Ledger) -> None:
        rank = max(ledger.ranks, key=lambda rank: rank.tokens)
        blocks = sum(ledger.blocks_for(work.end) for ran in rank.passes for work in ran.work)
        for name, twist, circumstances in self._pending:
            moment = self._step, name, rank.tokens, blocks
            self.reached.setdefault((twist, hash(circumstances)), moment)
        self._pending.clear()
