"""Names the scheduler situations that a run reaches, from its events alone.

This is the search's coverage signal. Unlike line coverage it works for any engine, and it tells
apart what bugs tell apart: not "preempted", but "preempted in flight, then resumed on a hit".
"""

from enum import IntEnum, auto
from typing import TypeAlias

from attrs import define

from stepcheck.run.runner import Observer
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Aborted, CacheReset, Event, Ran, Stepped, Submitted
from stepcheck_spec.facts import Rank, TrackedRequest
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Batch, Config, Request, Row, Sampled, Step


class Transition(IntEnum):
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
        Transition.PREEMPTED_MID_PREFILL,
        Transition.PREEMPTED_DECODING,
        Transition.ABORTED_MID_PREFILL,
        Transition.ABORTED_IN_FLIGHT,
        Transition.STOPPED_WITHIN_DRAFTS,
        Transition.RAN_AFTER_ITS_END,
        Transition.REACHED_MAX_TOKENS,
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
        self.transitions: set[int] = set()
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
                self._note(request.id, Transition.ARRIVED)
                if self._config.priority:
                    self._outrank(request, ledger)
            case Aborted(name):
                self._note(name, self._abort(ledger.requests[name]))
            case CacheReset(voided):
                self._reset_at = self._step if voided else self._reset_at
                transition = (
                    Transition.OUTLIVED_A_RESET if voided else Transition.OUTLIVED_A_REFUSED_RESET
                )
                for name in ledger.open:
                    self._note(name, transition)

    def _batch(self, batch: Batch, results: tuple[Sampled, ...], ledger: Ledger) -> None:
        for row, sampled in zip(batch.rows, results, strict=True):
            if track := self._tracks.get(row.request_id):
                tracked = ledger.requests[row.request_id]
                self._row(row, len(sampled.tokens) - 1, track, tracked)
                if track.end < len(tracked.history.tokens):
                    ahead = row is not batch.rows[-1]
                    transition = (
                        Transition.PARTIAL_CHUNK_AHEAD_OF_OTHERS
                        if ahead
                        else Transition.PARTIAL_CHUNK
                    )
                    self._note(tracked.id, transition, track.end)

    def _row(self, row: Row, accepted: int, track: _Track, tracked: TrackedRequest) -> None:
        name, start, end = tracked.id, row.start, row.start + len(row.tokens)
        own_end, known = end - row.num_drafts, len(tracked.history.tokens)
        if tracked.ended:
            self._note(name, Transition.RAN_AFTER_ITS_END)
        elif not tracked.furthest:
            hit = (
                Transition.STARTED_ON_A_FULL_HIT
                if start + 1 >= known
                else Transition.STARTED_ON_A_HIT
            )
            self._note(name, hit if start else Transition.STARTED, known)
        elif start != track.end:
            if start < track.end:
                self._note_preemption(tracked, track)
            hit = (
                Transition.RESUMED_FURTHER_ON if start > track.end else Transition.RESUMED_ON_A_HIT
            )
            self._note(name, hit if start else Transition.RESUMED, known)
        elif track.dropped:
            self._note(name, Transition.RETURNED)
        elif own_end > tracked.history.settled:
            self._note(name, Transition.RAN_AHEAD)
        if row.num_drafts:
            self._drafts(row, accepted, tracked)
        if end >= self._config.max_model_len - 1:
            self._note(name, Transition.REACHED_MODEL_LENGTH)
        track.end, track.dropped = own_end + accepted, False

    def _drafts(self, row: Row, accepted: int, tracked: TrackedRequest) -> None:
        size, last = self._config.block_size, row.start + len(row.tokens) - 1
        if row.start < len(tracked.request.prompt):
            self._note(tracked.id, Transition.DRAFTS_AFTER_A_PREFILL)
        elif (last - row.num_drafts + accepted) // size < last // size:
            self._note(tracked.id, Transition.DRAFTS_REJECTED_OVER_AN_EDGE)
        elif row.num_drafts < self._config.draft_tokens:
            self._note(tracked.id, Transition.DRAFTS_TRIMMED)
        elif accepted:
            self._note(tracked.id, Transition.DRAFTS_ACCEPTED)

    def _close(self, step: Step, ledger: Ledger) -> None:
        for output in step.outputs:
            if output.finish and output.request_id in ledger.open:
                self._finish(ledger.open[output.request_id], output.finish, len(output.tokens))
        for name, tracked in ledger.open.items():
            track = self._tracks.get(name)
            if track and not track.dropped and tracked.last_row_at != self._step:
                track.dropped = True
                self._note(name, self._absence(tracked, track, ledger.ranks[tracked.request.rank]))
        if self._now:
            self._note_coincidences(step, ledger)
            self._file(ledger)
        self._step += 1

    def _finish(self, tracked: TrackedRequest, finish: str, tokens: int) -> None:
        if tracked.last:
            return
        if finish == "stop":
            beyond = tracked.history.settled + tokens < len(tracked.history.tokens)
            self._note(
                tracked.id, Transition.STOPPED_WITHIN_DRAFTS if beyond else Transition.STOPPED
            )
        else:
            self._note(
                tracked.id, Transition.REACHED_MAX_TOKENS if tracked.fits else Transition.REFUSED
            )
        self._tracks[tracked.id].dropped = True

    def _absence(self, tracked: TrackedRequest, track: _Track, rank: Rank) -> Transition:
        if not tracked.furthest:
            return Transition.WAITED
        config = self._config
        if rank.tokens >= config.max_batch_tokens or rank.rows >= config.max_batch_requests:
            return Transition.CROWDED_OUT
        if track.end < len(tracked.history.tokens) - 1:
            return Transition.DROPPED_MID_PREFILL
        return (
            Transition.DROPPED_IN_FLIGHT
            if self._in_flight(tracked)
            else Transition.DROPPED_DECODING
        )

    def _abort(self, tracked: TrackedRequest) -> Transition:
        if self._in_flight(tracked):
            return Transition.ABORTED_IN_FLIGHT
        return (
            Transition.ABORTED_MID_PREFILL
            if tracked.furthest and not tracked.prefilled
            else Transition.ABORTED
        )

    def _note_preemption(self, tracked: TrackedRequest, track: _Track) -> None:
        """It went back. Unless a reset was the cause, it was preempted after its previous row."""
        if tracked.last_row_at is None or tracked.last_row_at < self._reset_at:
            return
        prefilling = track.end < len(tracked.history.tokens) - 1
        transition = (
            Transition.PREEMPTED_MID_PREFILL if prefilling else Transition.PREEMPTED_DECODING
        )
        config = self._config
        moment = tracked.last_row_at + 1, tracked.id, config.max_batch_tokens, config.num_blocks
        self.reached.setdefault((int(transition), hash((track.recent, self._switches))), moment)

    def _in_flight(self, tracked: TrackedRequest) -> bool:
        return len(tracked.history.tokens) > tracked.history.settled

    def _outrank(self, request: Request, ledger: Ledger) -> None:
        for name, tracked in ledger.ranks[request.rank].open.items():
            if tracked.furthest and tracked.request.priority > request.priority:
                self._note(name, Transition.OUTRANKED)

    def _note(self, name: str, transition: int, position: int | None = None) -> None:
        track, transition = self._tracks[name], int(transition)
        earlier, previous = track.recent
        if transition == previous:
            return
        track.recent = previous, transition
        self._now[transition] = name
        self.transitions.add(transition)
        self._pending += (
            (name, transition, (0, earlier, previous)),
            (name, transition, (1, previous, self._switches)),
        )
        if position is not None:
            size = self._config.block_size
            self._pending.append((name, transition, (2, previous, position % size == 0, size > 1)))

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
        for transition, name in self._now.items():
            self._pending.append((name, transition, (3, *limits)))
            others = (other for other, whose in self._now.items() if whose != name)
            self._pending += [(name, transition, (4, other)) for other in others]
        self._now.clear()

    def _file(self, ledger: Ledger) -> None:
        rank = max(ledger.ranks, key=lambda rank: rank.tokens)
        blocks = sum(ledger.blocks_for(checked.end) for ran in rank.batches for checked in ran.rows)
        for name, transition, circumstances in self._pending:
            moment = self._step, name, rank.tokens, blocks
            self.reached.setdefault((transition, hash(circumstances)), moment)
        self._pending.clear()
