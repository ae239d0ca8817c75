"""A second opinion on a run in which the shadow found nothing: that of a tiny real model.

The model hears a run's events once it is over, outside the engine's process. So it cannot steer the
engine, use up its timeout or be blamed on it. Torch is imported when one is made.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from attrs import evolve

from stepcheck.files.errors import InputError
from stepcheck.run.runner import Outcome
from stepcheck_spec.checker import Checker
from stepcheck_spec.events import Event, Ran, Stepped
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.rules.batch import BatchShape
from stepcheck_spec.rules.capacity import CacheCapacity
from stepcheck_spec.rules.kv import KvIntegrity

if TYPE_CHECKING:
    from stepcheck.run.logits import Mismatch

CLAUSE = "logits"
"""Under which a mismatch is charged to `kv-integrity`."""
MOST_POSITIONS = 4096
"""Attention takes quadratic memory, and one wrong key among many more would hardly show."""

_PRESUMED = frozenset({BatchShape.id, CacheCapacity.id, KvIntegrity.id})
"""Once an engine has used its waiver of one of these, its logits have no reason to be right."""


def is_mismatch(violation: Violation) -> bool:
    return (violation.rule, violation.clause) == (KvIntegrity.id, CLAUSE)


class RealModel:
    def __init__(self) -> None:
        try:
            from stepcheck.run.logits import LogitCheck
        except ModuleNotFoundError as error:
            raise InputError(
                f"the real model needs {error.name}: in a checkout, pip install '.[torch]'"
            ) from error
        self._check = LogitCheck()

    def review(
        self, outcome: Outcome, events: list[Event], checker: Checker
    ) -> tuple[Outcome, list[Event]]:
        """Amend an outcome, and end its events at the mismatch. `checker` has heard nothing yet."""
        if outcome.violation:
            return outcome, events
        heard = _before_waiver(events, checker) if outcome.waived & _PRESUMED else events
        heard = _before_long_row(heard) if self._check.covers(checker.ledger.config) else []
        mismatch = self._check.first_mismatch(checker.ledger.config, heard)
        compared = _count_rows(heard)
        outcome = evolve(outcome, compared=compared, uncompared=_count_rows(events) - compared)
        if mismatch is None:
            return outcome, events
        events = events[: mismatch.event + 1]
        violation = _violation(mismatch, sum(isinstance(event, Stepped) for event in events))
        exercised = outcome.exercised | {violation.rule}
        return evolve(outcome, violation=violation, exercised=exercised), events


def describe(compared: int, uncompared: int) -> str:
    text = f"Rows whose logits on a real model were compared with a dense pass: {compared:,}."
    if uncompared:
        text += (
            " Left out, with transfers or only chunk or state caches, after a waived break or a "
            f"row beyond {MOST_POSITIONS:,} positions: {uncompared:,}."
        )
    return text


def _before_waiver(events: list[Event], checker: Checker) -> list[Event]:
    for at, event in enumerate(events):
        checker.feed(event)
        if checker.waived & _PRESUMED:
            return events[:at]
    return events


def _before_long_row(events: list[Event]) -> list[Event]:
    for at, event in enumerate(events):
        rows = event.batch.rows if isinstance(event, Ran) else ()
        if any(row.start + len(row.tokens) > MOST_POSITIONS for row in rows):
            return events[:at]
    return events


def _count_rows(events: Iterable[Event]) -> int:
    return sum(len(event.batch.rows) for event in events if isinstance(event, Ran))


def _violation(mismatch: "Mismatch", step: int) -> Violation:
    message = (
        f"on a real model, the logits of request {mismatch.request_id} at position "
        f"{mismatch.position} differ by {mismatch.error:.2g} from those of a dense pass over its "
        f"own tokens, though the shadow saw no wrong read."
    )
    return Violation(KvIntegrity.id, CLAUSE, step, message, (mismatch.request_id,))
