"""The rule against leaks."""

from collections import Counter
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedStep, Rank, Report, TrackedRequest
from stepcheck_spec.records import Finish
from stepcheck_spec.rules.base import Rule, count

_MOST_NAMED = 6


@define(eq=False)
class Reclaim(Rule):
    """Finished requests are reclaimed."""

    id = "reclaim"
    ends_the_run = True
    clauses: ClassVar = {
        "blocks": (
            "A request may hold blocks from its submission until `patience` quiet steps after it "
            "ends. A rank's blocks in use never exceed the full lengths of those that may."
        ),
        "after-finish": "A request gets at most `overlap` rows after its finish is reported.",
        "after-abort": "A request gets no row `patience` or more steps after its abort.",
        "last-request": (
            "A drained engine is stepped on until its pools are free or that time is up. "
            "Then each rank serves a last request of the largest size that fits."
        ),
    }
    exercised_when = "`free_blocks` was seen to move, or a last request needed the whole pool"

    _late_rows: Counter[str] = field(factory=Counter)
    _free: tuple[int, ...] | None = None

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.novel:
            tracked = checked.tracked
            if tracked.finished_at is not None:
                self._check_after_finish(tracked.id, f"at step {tracked.finished_at}")
            if (
                tracked.aborted_at is not None
                and self.run.steps_since(tracked.aborted_at) >= self.run.patience
            ):
                late = count(self.run.step - tracked.aborted_at, "step")
                self.fail(
                    "after-abort", f"request {tracked.id} ran {late} after its abort.", tracked.id
                )
        for row in ran.batch.rows if len(ran.rows) < len(ran.batch.rows) else ():
            name, finished = row.request_id, self.run.forgotten.get(row.request_id)
            if finished:
                self._check_after_finish(name, "long ago")
            elif finished is not None:
                self.fail("after-abort", f"request {name} ran long after its abort.", name)

    def on_step(self, step: CheckedStep) -> None:
        if step.record.free_blocks is not None:
            self.exercised |= self._free not in (None, step.record.free_blocks)
            self._free = step.record.free_blocks
            for rank, free in zip(self.run.ranks, step.record.free_blocks, strict=False):
                self._check_blocks(rank, self.run.config.num_blocks - free)
        for report in step.finishes:
            if report.tracked and report.tracked.last:
                self._check_last_request(report.tracked, report)

    def _check_after_finish(self, name: str, when: str) -> None:
        self._late_rows[name] += 1
        late, overlap = self._late_rows[name], self.run.config.overlap
        if late > overlap:
            self.fail(
                "after-finish",
                f"request {name} got {count(late, 'row')} after its finish was reported "
                f"{when}, and overlap is {overlap}.",
                name,
            )

    def _check_blocks(self, rank: Rank, used: int) -> None:
        if used <= rank.holder_blocks:
            return
        gone = [
            tracked.id
            for tracked in self.run.requests.values()
            if rank.index in tracked.homes and tracked.id not in rank.holders
        ]
        if rank.holders:
            excuse = f"the requests that may hold any need at most {rank.holder_blocks}"
        elif gone or self.run.forgotten:
            excuse = f"its last request ended more than {self.run.patience} quiet steps ago"
        else:
            excuse = "it has had no request"
        holders = [id for id in rank.holders if id in self.run.requests]
        message = f"rank {rank.index} has {count(used, 'block')} in use, and {excuse}."
        self.fail("blocks", message + self._last_holders(rank, gone), *gone, *holders)

    def _last_holders(self, rank: Rank, gone: list[str]) -> str:
        """The blocks that ended requests were the last to name. The lost ones are never reused."""
        mine = (each for each in self.run.requests.values() if each.request.rank == rank.index)
        holders: dict[int, TrackedRequest] = {}
        for tracked in sorted(mine, key=lambda each: each.last_row_at or 0):
            holders |= dict.fromkeys(tracked.table, tracked)
        suspects = []
        for name in gone:
            tracked = self.run.requests[name]
            if held := [str(entry) for entry in tracked.table if holders[entry] is tracked]:
                how = "finished" if tracked.aborted_at is None else "was aborted"
                more = ", ..." * (len(held) > _MOST_NAMED)
                suspects.append(f"[{', '.join(held[:_MOST_NAMED])}{more}] by {name}, which {how}")
        if not suspects:
            return ""
        return (
            f" No row has named these since their last holder: {'; '.join(suspects[:_MOST_NAMED])}."
        )

    def _check_last_request(self, tracked: TrackedRequest, report: Report) -> None:
        if report.finish == Finish.FAILED and self.run.may_fail(tracked):
            return
        if tracked.reported < tracked.request.max_tokens:
            how = f"it ended with '{report.finish}' and no token."
            self.fail("last-request", unserved(tracked, how), tracked.id)
        self.exercised |= self.run.blocks_for(tracked.furthest) >= self.run.config.num_blocks


def unserved(tracked: TrackedRequest, how: str) -> str:
    size = len(tracked.request.prompt) + tracked.request.max_tokens
    return (
        f"once drained, the engine did not serve a last request ({tracked.id}) of {size} tokens, "
        f"the largest that fits, so earlier requests may still hold blocks or seats: {how}"
    )
