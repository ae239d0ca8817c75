"""The turns that a request's life can take, by which the search tells one run from another."""

from enum import IntEnum, auto
from zlib import crc32

from stepcheck_spec.events import Action


class Transition(IntEnum):
    """Something that happens to a request. Going on as before is none."""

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
    """It goes on where it was, after missing some steps."""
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
    OVERTAKEN_MID_PREFILL = auto()
    """It missed a step with room to spare, in which one that had run behind it went on."""
    OVERTAKEN_DECODING = auto()


LEAVING_BLOCKS = frozenset(
    {
        Transition.PREEMPTED_MID_PREFILL,
        Transition.PREEMPTED_DECODING,
        Transition.OVERTAKEN_MID_PREFILL,
        Transition.OVERTAKEN_DECODING,
        Transition.ABORTED_MID_PREFILL,
        Transition.ABORTED_IN_FLIGHT,
        Transition.STOPPED_WITHIN_DRAFTS,
        Transition.RAN_AFTER_ITS_END,
        Transition.REACHED_MAX_TOKENS,
    }
)
"""A request gives up its blocks, which may leave them wrongly cached."""

IN_MID_PROMPT = frozenset({Transition.PARTIAL_CHUNK, Transition.PARTIAL_CHUNK_AHEAD_OF_OTHERS})
IN_MID_RUN = IN_MID_PROMPT | {Transition.RAN_AHEAD, Transition.DRAFTS_REJECTED_OVER_AN_EDGE}
"""A request has work half done, which a preemption would have to undo."""


def outlived(action: Action) -> int | None:
    """The transition of a request that is open during an action, of whichever feature.

    There is one for each answer. An action that has none only ends what another began.
    """
    if action.answer is None:
        return None
    return crc32(f"{action.name} {getattr(action, action.answer)}".encode())
