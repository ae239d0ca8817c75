"""The rule that an engine's explanations are true, as far as the run can tell."""

from typing import ClassVar, NoReturn

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedStep, Rank, TrackedRequest
from stepcheck_spec.records import Kind, Reason
from stepcheck_spec.rules.base import Limit, Rule, count

_CHECKED = frozenset(Reason)
_NOT_QUEUED = _CHECKED - {Reason.QUEUED}
_SETTINGS: dict[str, str] = {
    Reason.TOKEN_BUDGET: "max_batch_tokens",
    Reason.REQUEST_LIMIT: "max_batch_requests",
    Reason.CACHE_CAPACITY: "num_blocks",
}
"""The limit that a reason blames."""


@define(eq=False)
class ExclusionReason(Rule):
    """No reason in `excluded` is refuted by the run.

    Any other reason is shown, not checked. Nor are the numbers, or a request that has ended.
    """

    id = "exclusion-reason"
    clauses: ClassVar = {
        "token-budget": (
            "The rank's tokens in that step, plus the request's next row, exceed the budget. "
            "That row is taken at its largest: with every draft, and with no prefix hit."
        ),
        "request-limit": "The rank's rows, or its requests that may hold blocks, reach the limit.",
        "cache-capacity": (
            "The request and the others that may hold blocks, at full length, exceed the pool."
        ),
        "step-type": "The rank ran the other kind of batch.",
        "queued": "Another request is excluded, for another reason.",
        "in-flight": "The request had a row in the last `overlap` steps.",
    }
    exercised_when = "the engine gave a reason that the suite can check"

    _most_room: dict[str, tuple[int, int]] = field(factory=dict)
    """For a request held back by the budget, the most tokens that were left, and in which step."""

    def on_batch(self, ran: CheckedBatch) -> None:
        # Only its next row shows that a request had kept its KV, and so how little it needed.
        for checked in ran.rows if self._most_room else ():
            claim = self._most_room.pop(checked.tracked.id, None)
            if claim and not self.run.config.prefix_cache:
                self._check_budget(checked.tracked, checked.row.start, *claim)

    def on_step(self, step: CheckedStep) -> None:
        if not step.record.excluded:
            return
        reasons = {why.reason for why in step.record.excluded.values()}
        checked = _CHECKED
        if len(reasons) > 1 and step.record.excluded.keys() <= self.run.requests.keys():
            # All of a long queue is judged at once.
            self.exercised |= Reason.QUEUED in reasons
            checked = _NOT_QUEUED
        for request_id, why in step.record.excluded.items():
            if why.reason not in checked:
                continue
            self.exercised = True
            tracked = self.run.requests.get(request_id)
            if tracked is None and request_id not in self.run.forgotten:
                message = f"{request_id!r} is excluded, and was never submitted."
                self.fail(why.reason, message, named=[request_id])
            if tracked is None or tracked.ended:
                continue
            if why.reason == Reason.QUEUED:
                if len(reasons) == 1:
                    self._refute(
                        tracked, why.reason, "nothing is held up that it could queue behind"
                    )
            elif fact := self._refutation(
                tracked, why.reason, self.run.ranks[tracked.request.rank]
            ):
                self._refute(tracked, why.reason, fact)

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._most_room.pop(tracked.id, None)

    def _refutation(self, tracked: TrackedRequest, reason: str, rank: Rank) -> str | None:
        config = self.run.config
        match reason:
            case Reason.TOKEN_BUDGET:
                claim = config.max_batch_tokens - rank.tokens, self.run.step
                self._check_budget(tracked, 0, *claim)
                if tracked.last_row_at != self.run.step:
                    self._most_room[tracked.id] = max(claim, self._most_room.get(tracked.id, claim))
            case Reason.REQUEST_LIMIT if (
                max(rank.rows, len(rank.holders)) < config.max_batch_requests
            ):
                return (
                    f"the limit is {config.max_batch_requests}, and with it only "
                    f"{count(len(rank.holders), 'request')} may hold a seat"
                )
            case Reason.CACHE_CAPACITY if rank.holder_blocks <= config.num_blocks:
                return (
                    f"it and all the others need at most {rank.holder_blocks} "
                    f"of the {config.num_blocks} blocks"
                )
            case Reason.STEP_TYPE if rank.batches and not self._ran_other_kind(tracked, rank):
                return "it has its prompt to prefill, and its rank ran no decode batch"
            case Reason.IN_FLIGHT if (
                tracked.last_row_at is None
                or self.run.steps_since(tracked.last_row_at) > config.overlap
            ):
                return f"it had no row in the last {count(config.overlap, 'step')}"
        return None

    def _check_budget(self, tracked: TrackedRequest, start: int, room: int, step: int) -> None:
        needed = len(tracked.history.tokens) - start + self.run.config.draft_tokens
        if needed <= room:
            fact = f"it needed at most {count(needed, 'token')}, with {room} left at step {step}"
            self._refute(tracked, Reason.TOKEN_BUDGET, fact, step)

    def _ran_other_kind(self, tracked: TrackedRequest, rank: Rank) -> bool:
        # Any request may need a prefill, since it may have been preempted.
        may_decode = self.run.config.prefix_cache or tracked.furthest + 1 >= len(
            tracked.request.prompt
        )
        return may_decode or any(
            ran.batch.kind != Kind.PREFILL and not ran.prefill for ran in rank.batches
        )

    def _refute(
        self, tracked: TrackedRequest, reason: str, fact: str, step: int | None = None
    ) -> NoReturn:
        setting = _SETTINGS.get(reason)
        self.fail(
            str(reason),
            f"request {tracked.id} was excluded for '{reason}', but {fact}.",
            tracked.id,
            moments=[] if step is None else [(tracked.id, step)],
            limit=Limit(setting, tracked.request.rank) if setting else None,
        )
