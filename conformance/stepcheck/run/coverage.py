"""Names the scheduler situations that a run reaches, from its events alone.

This is the search's coverage signal. Unlike line coverage it works for an engine in any language,
and it tells apart what bugs tell apart: not "preempted", but "preempted in flight, then resumed on
a hit". A *situation* is one transition of one request, in one of several kinds of circumstance:
after the two transitions before it, under the config's switches, at a block's edge, with some
limits reached, or in the same step as another request's transition.
"""

from enum import IntEnum, auto
from typing import TypeAlias
from zlib import crc32

from attrs import define

from stepcheck.features.catalogue import SUPPORT
from stepcheck.run.lifecycle import Lifecycle, Move
from stepcheck.run.runner import Observer
from stepcheck.run.transitions import Transition, outlived
from stepcheck.scenarios.edits import features_in
from stepcheck.scenarios.hooks import Support
from stepcheck.scenarios.mutant import Moment
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Aborted, Action, Event, Ran, Stepped, Submitted
from stepcheck_spec.facts import Rank, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Batch, Config, Feature, Finish, Request, Row, Sampled, Step

Situation: TypeAlias = tuple[int, int]
"""A transition, and a hash of its circumstances. Made of ints, it is the same in every process."""

_DEEP_OVERLAP = 2
"""Any depth from here on is the same circumstance."""
_NO_CIRCUMSTANCE = {Feature.DATA_PARALLEL, Feature.SEVERAL_STOP_TOKENS}
"""These switches leave a request's way through the scheduler as it is."""
_WITH_TURNS = [each for each in SUPPORT.values() if type(each).turns is not Support.turns]
_WHEN_OVERTAKEN = {
    Transition.DROPPED_MID_PREFILL: Transition.OVERTAKEN_MID_PREFILL,
    Transition.DROPPED_DECODING: Transition.OVERTAKEN_DECODING,
}


class _Circumstance(IntEnum):
    EARLIER_TRANSITIONS = auto()
    SWITCHES = auto()
    BLOCK_EDGE = auto()
    LIMITS_REACHED = auto()
    ANOTHER_REQUEST = auto()


@define
class _Track(Lifecycle):
    absent: bool = False
    """It has missed a step since its latest row, or has ended."""
    began: tuple[int, int] = (0, 0)
    """The step, and the place in its batch, of the row with which it last started or resumed."""
    recent: tuple[int, int] = (0, 0)
    """Its last two transitions."""


class Coverage(Observer):
    """Notes the first moment at which a run reaches each situation."""

    def __init__(self, config: Config) -> None:
        self.reached: dict[Situation, Moment] = {}
        self.transitions: set[int] = set()
        """Those of a step that a violation cut short too."""
        self._config = config
        used = features_in(config) - _NO_CIRCUMSTANCE
        self._switches = hash(
            (*(each in used for each in Feature), config.overlap >= _DEEP_OVERLAP)
        )
        self._tracks: dict[str, _Track] = {}
        self._now: dict[int, str] = {}
        """The transitions of the current step, each with a request that had it."""
        self._pending: list[tuple[str, int, tuple[int, ...]]] = []
        """The step's situations. Their moment is known only once the step is over."""
        self._step = self._reset_at = 0

    def saw(self, event: Event, checker: Checker) -> None:
        ledger = checker.ledger
        match event:
            case Ran(batch, results):
                self._hear_batch(batch, results, ledger)
            case Stepped(step):
                self._hear_step(step, ledger)
            case Submitted(request, last=False):
                self._hear_arrival(request, ledger)
            case Aborted(name):
                self._note(name, _kind_of_abort(ledger.requests[name]))
            case Action():
                self._hear_action(event, ledger)
        for support in _WITH_TURNS:
            for name, turn in support.turns(event, ledger):
                if name in self._tracks:
                    self._note(name, crc32(turn.encode()))

    def _hear_arrival(self, request: Request, ledger: Ledger) -> None:
        self._tracks[request.id] = _Track()
        self._note(request.id, Transition.ARRIVED)
        if self._config.priority:
            for name, other in ledger.ranks[request.rank].open.items():
                if other.furthest and other.request.priority > request.priority:
                    self._note(name, Transition.OUTRANKED)

    def _hear_action(self, action: Action, ledger: Ledger) -> None:
        if action == CacheReset(voided=True):
            self._reset_at = self._step
        if transition := outlived(action):
            for name in ledger.open:
                self._note(name, transition)

    def _hear_batch(self, batch: Batch, results: tuple[Sampled, ...], ledger: Ledger) -> None:
        for place, (row, result) in enumerate(zip(batch.rows, results, strict=True)):
            if (track := self._tracks.get(row.request_id)) is None:
                continue
            tracked = ledger.requests[row.request_id]
            if track.move(row) is not Move.WENT_ON:
                track.began = self._step, place
            self._hear_start_of_row(row, track, tracked)
            if row.num_drafts:
                self._hear_drafts(row, len(result.tokens) - 1, tracked)
            if row.start + len(row.tokens) >= self._config.max_model_len - 1:
                self._note(tracked.id, Transition.REACHED_MODEL_LENGTH)
            track.advance(row, result)
            track.absent = False
            if track.computed < len(tracked.history.tokens):
                chunk = Transition.PARTIAL_CHUNK_AHEAD_OF_OTHERS
                if row is batch.rows[-1]:
                    chunk = Transition.PARTIAL_CHUNK
                self._note(tracked.id, chunk, track.computed)

    def _hear_start_of_row(self, row: Row, track: _Track, tracked: TrackedRequest) -> None:
        name, known, move = tracked.id, len(tracked.history.tokens), track.move(row)
        if tracked.ended:
            self._note(name, Transition.RAN_AFTER_ITS_END)
        elif move is Move.WENT_ON:
            if track.absent:
                self._note(name, Transition.RETURNED)
            elif row.start + len(row.tokens) - row.num_drafts > tracked.history.settled:
                self._note(name, Transition.RAN_AHEAD)
        elif move is Move.STARTED:
            self._note(name, _kind_of_start(row.start, known), known)
        elif move is Move.SKIPPED_AHEAD:
            self._note(name, Transition.RESUMED_FURTHER_ON, known)
        else:
            self._note_preemption(tracked, track)
            self._note(
                name, Transition.RESUMED_ON_A_HIT if row.start else Transition.RESUMED, known
            )

    def _hear_drafts(self, row: Row, accepted: int, tracked: TrackedRequest) -> None:
        size, last = self._config.block_size, row.start + len(row.tokens) - 1
        last_accepted = last - row.num_drafts + accepted
        if row.start < len(tracked.request.prompt):
            self._note(tracked.id, Transition.DRAFTS_AFTER_A_PREFILL)
        elif last_accepted // size < last // size:
            self._note(tracked.id, Transition.DRAFTS_REJECTED_OVER_AN_EDGE)
        elif row.num_drafts < self._config.draft_tokens:
            self._note(tracked.id, Transition.DRAFTS_TRIMMED)
        elif accepted:
            self._note(tracked.id, Transition.DRAFTS_ACCEPTED)

    def _hear_step(self, step: Step, ledger: Ledger) -> None:
        for output in step.outputs:
            tracked = ledger.open.get(output.request_id) if output.finish else None
            if tracked and not tracked.last:
                self._note(tracked.id, _kind_of_finish(tracked, output.finish, len(output.tokens)))
                self._tracks[tracked.id].absent = True
        for name, tracked in ledger.open.items():
            track = self._tracks.get(name)
            if track and not track.absent and tracked.last_row_at != self._step:
                track.absent = True
                rank = ledger.ranks[tracked.request.rank]
                absence = self._kind_of_absence(tracked, track, rank)
                self._note(name, absence)
                if absence in _WHEN_OVERTAKEN and self._is_overtaken(tracked, rank):
                    self._note(name, _WHEN_OVERTAKEN[absence])
        if self._now:
            self._note_coincidences(step, ledger)
            self._file_situations(ledger)
        self._step += 1

    def _kind_of_absence(self, tracked: TrackedRequest, track: _Track, rank: Rank) -> Transition:
        config = self._config
        if not track.started:
            return Transition.WAITED
        if rank.tokens >= config.max_batch_tokens or rank.rows >= config.max_batch_requests:
            return Transition.CROWDED_OUT
        if _is_mid_prefill(tracked, track):
            return Transition.DROPPED_MID_PREFILL
        return (
            Transition.DROPPED_IN_FLIGHT if _is_in_flight(tracked) else Transition.DROPPED_DECODING
        )

    def _is_overtaken(self, tracked: TrackedRequest, rank: Rank) -> bool:
        tracks = self._tracks
        others = (row.tracked for ran in rank.batches for row in ran.rows)
        began = tracks[tracked.id].began
        return any(each.id in tracks and tracks[each.id].began > began for each in others)

    def _note_preemption(self, tracked: TrackedRequest, track: _Track) -> None:
        """It went back. Unless a reset was the cause, it was preempted after its previous row."""
        if tracked.last_row_at is None or tracked.last_row_at < self._reset_at:
            return
        transition = Transition.PREEMPTED_DECODING
        if _is_mid_prefill(tracked, track):
            transition = Transition.PREEMPTED_MID_PREFILL
        config = self._config
        moment = Moment(
            tracked.last_row_at + 1, tracked.id, config.max_batch_tokens, config.num_blocks
        )
        self.reached.setdefault((int(transition), hash((track.recent, self._switches))), moment)

    def _note(self, name: str, transition: int, position: int | None = None) -> None:
        """With a position, it also matters whether that is at the edge of a block."""
        track, transition = self._tracks[name], int(transition)
        earlier, previous = track.recent
        if transition == previous:
            return
        track.recent = previous, transition
        self._now[transition] = name
        self.transitions.add(transition)
        self._pending += (
            (name, transition, (_Circumstance.EARLIER_TRANSITIONS, earlier, previous)),
            (name, transition, (_Circumstance.SWITCHES, previous, self._switches)),
        )
        if position is not None:
            size = self._config.block_size
            edge = _Circumstance.BLOCK_EDGE, previous, position % size == 0, size > 1
            self._pending.append((name, transition, edge))

    def _note_coincidences(self, step: Step, ledger: Ledger) -> None:
        """The transitions that fell in one step, and which limits were reached in it."""
        config, ranks = self._config, ledger.ranks
        limits = (
            _Circumstance.LIMITS_REACHED,
            any(rank.tokens >= config.max_batch_tokens for rank in ranks),
            any(rank.rows >= config.max_batch_requests for rank in ranks),
            0 in (step.free_blocks or ()),
            any(not rank.rows for rank in ranks),
            config.ranks > 1,
        )
        for transition, name in self._now.items():
            self._pending.append((name, transition, limits))
            self._pending += [
                (name, transition, (_Circumstance.ANOTHER_REQUEST, other))
                for other, whose in self._now.items()
                if whose != name
            ]
        self._now.clear()

    def _file_situations(self, ledger: Ledger) -> None:
        rank = max(ledger.ranks, key=lambda rank: rank.tokens)
        blocks = sum(ledger.blocks_for(each.end) for ran in rank.batches for each in ran.rows)
        moments: dict[str, Moment] = {}  # They are sent to the search, so make each only once.
        for name, transition, circumstances in self._pending:
            if name not in moments:
                moments[name] = Moment(self._step, name, rank.tokens, blocks)
            self.reached.setdefault((transition, hash(circumstances)), moments[name])
        self._pending.clear()


def _kind_of_start(start: int, known_tokens: int) -> Transition:
    if not start:
        return Transition.STARTED
    if start + 1 >= known_tokens:
        return Transition.STARTED_ON_A_FULL_HIT
    return Transition.STARTED_ON_A_HIT


def _kind_of_abort(tracked: TrackedRequest) -> Transition:
    if _is_in_flight(tracked):
        return Transition.ABORTED_IN_FLIGHT
    if tracked.furthest and not tracked.prefilled:
        return Transition.ABORTED_MID_PREFILL
    return Transition.ABORTED


def _kind_of_finish(tracked: TrackedRequest, finish: str | None, tokens: int) -> Transition:
    if finish != Finish.STOP:
        return Transition.REACHED_MAX_TOKENS if tracked.fits else Transition.REFUSED
    sampled_further = tracked.history.settled + tokens < len(tracked.history.tokens)
    return Transition.STOPPED_WITHIN_DRAFTS if sampled_further else Transition.STOPPED


def _is_in_flight(tracked: TrackedRequest) -> bool:
    return len(tracked.history.tokens) > tracked.history.settled


def _is_mid_prefill(tracked: TrackedRequest, track: _Track) -> bool:
    """More is left to compute than its newest token."""
    return track.computed < len(tracked.history.tokens) - 1
