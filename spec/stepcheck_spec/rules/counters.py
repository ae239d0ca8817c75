"""The promise that an engine's statistics are true. People scale their fleets on them.

A run does not fix every count. A preemption may leave no trace in the rows, and a result may be
thrown away before it is counted. So the rule keeps a least and a most for each counter. Whatever
may be counted raises the most at once. What must be counted raises the least when its request
reports a finish, by which time the engine has had every chance to count it.
"""

from collections import Counter, defaultdict
from typing import ClassVar

from attrs import asdict, define, field

from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.records import TOKEN_IDS
from stepcheck_spec.rules.base import Rule

_CLAUSES = {
    "prefix_queries": "prefix",
    "prefix_hits": "prefix",
    "preemptions": "preemptions",
    "drafted": "drafts",
    "accepted": "drafts",
}


@define
class _Owed:
    """What one request must have been counted for by its finish."""

    counts: Counter[str] = field(factory=Counter)
    verified: list[tuple[int, int, int]] = field(factory=list)
    """For each row with drafts: where its result ends, its drafts, and the accepted ones."""


@define(eq=False)
class TrueCounters(Rule):
    """The engine's `counters` agree with the run.

    Each may be reported at any time from its cause to the step in which its request finishes.
    """

    id = "true-counters"
    clauses: ClassVar = {
        "prefix": (
            "`prefix_hits` adds up the positions at which first rows start and, with the prefix "
            "cache on, `prefix_queries` the lengths of their prompts."
        ),
        "preemptions": (
            "`preemptions` counts at least each row that goes back with no reset before it, and at "
            "most each time that a request may have lost its KV."
        ),
        "drafts": (
            "`drafted` and `accepted` count at least the rows whose tokens were all reported, "
            "padding aside, and at most all rows."
        ),
    }
    exercised_when = "a counter was reported that had to be above 0"

    _reported: Counter[str] = field(factory=Counter)
    _least: Counter[str] = field(factory=Counter)
    _most: Counter[str] = field(factory=Counter)
    _owed: defaultdict[TrackedRequest, _Owed] = field(factory=lambda: defaultdict(_Owed))
    _ran_before: set[TrackedRequest] = field(factory=set)
    """Those that had a row in the previous step, and had not finished."""
    _reset_at: int = -1

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset):
            self._reset_at = self.run.step
            self._most["preemptions"] += len(self._ran_before)

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.novel:
            tracked, start = checked.tracked, checked.row.start
            if tracked.last_row_at is None:
                counts = {"prefix_hits": start, "prefix_queries": len(tracked.request.prompt)}
                self._most.update(counts)
                if self.run.config.prefix_cache:
                    self._owed[tracked].counts.update(counts)
            elif start < tracked.latest_end:
                owed, settled = self._owed[tracked], tracked.history.settled
                self._most["preemptions"] += tracked.last_row_at >= self.run.step - 1
                owed.counts["preemptions"] += tracked.last_row_at >= self._reset_at
                owed.verified = [each for each in owed.verified if each[0] <= settled]

    def on_answer(self, ran: CheckedBatch) -> None:
        for checked in ran.novel:
            if checked.row.num_drafts:
                self._note_drafts(checked, len(ran.results[checked.index].tokens) - 1)

    def on_step(self, step: CheckedStep) -> None:
        ran = {row.tracked for rank in self.run.ranks for ran in rank.batches for row in ran.rows}
        self._most["preemptions"] += len(self._ran_before - ran)
        self._ran_before = ran
        for report in step.finishes:
            if tracked := report.tracked:
                ran.discard(tracked)
                self._settle(tracked)
        counters = asdict(step.record.counters) if step.record.counters else {}
        self._reported.update({name: gain for name, gain in counters.items() if gain is not None})
        for name, reported in self._reported.items():
            least, most = self._least[name], self._most[name]
            self.exercised |= least > 0
            if not least <= reported <= most:
                truth = f"at least {least}" if reported < least else f"at most {most}"
                message = f"the engine has counted {reported} {name}, and the run had {truth}."
                self.fail(
                    _CLAUSES[name], message, *(each.request_id for each in step.finishes), named=()
                )

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._owed.pop(tracked, None)

    def _note_drafts(self, checked: CheckedRow, accepted: int) -> None:
        row = checked.row
        self._most.update(drafted=row.num_drafts, accepted=accepted)
        real = sum(draft >= TOKEN_IDS.start for draft in row.tokens[-row.num_drafts :])
        self._owed[checked.tracked].verified.append(
            (checked.own_end + accepted + 1, real, accepted)
        )

    def _settle(self, tracked: TrackedRequest) -> None:
        owed = self._owed.pop(tracked, None)
        if owed is None or tracked.aborted_at is not None:
            return
        self._least.update(owed.counts)
        for end, drafted, accepted in owed.verified:
            if end <= tracked.history.settled:
                self._least.update(drafted=drafted, accepted=accepted)
