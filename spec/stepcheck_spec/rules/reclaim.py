"""The rule against leaks."""

from collections import Counter
from typing import ClassVar, NamedTuple

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedStep, Rank, Report, TrackedRequest
from stepcheck_spec.records import Finish
from stepcheck_spec.rules.base import Limit, NamedBlock, Rule, count

_MOST_NAMED = 6


class _Table(NamedTuple):
    """Some of a row's addresses."""

    entries: tuple[int, ...]
    width: int
    """How many slots one entry names."""


class _GivenUp(NamedTuple):
    """A preempted request's old blocks, which an engine may keep while a batch still uses them."""

    rank: int
    blocks: int
    until: int


@define(eq=False)
class Reclaim(Rule):
    """Finished requests are reclaimed."""

    id = "reclaim"
    ends_the_run = True
    clauses: ClassVar = {
        "blocks": (
            "A request may hold blocks from its submission until `patience` quiet steps after it "
            "ends. A rank's blocks in use never exceed the full lengths of those that may. One "
            "that goes back within `overlap` steps of its last row counts twice until those are "
            "over."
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
    _tables: dict[tuple[str, int], _Table] = field(factory=dict)
    """That of each request's latest row on each rank."""
    _given_up: list[_GivenUp] = field(factory=list)

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.novel:
            tracked = checked.tracked
            self._tables[tracked.id, ran.batch.rank] = _Table(checked.table or (), checked.width)
            if tracked.last_row_at is not None and checked.row.start < tracked.latest_end:
                until = tracked.last_row_at + self.run.config.overlap
                self._given_up.append(_GivenUp(ran.batch.rank, tracked.full_blocks, until))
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
        if self._given_up:
            self._given_up = [each for each in self._given_up if each.until >= self.run.step]
        if step.record.free_blocks is not None:
            self.exercised |= self._free not in (None, step.record.free_blocks)
            self._free = step.record.free_blocks
            for rank, free in zip(self.run.ranks, step.record.free_blocks, strict=False):
                self._check_blocks(rank, self.run.config.num_blocks - free)
        for report in step.finishes:
            if report.tracked and report.tracked.last:
                self._check_last_request(report.tracked, report)

    def on_forget(self, tracked: TrackedRequest) -> None:
        for rank in tracked.homes:
            self._tables.pop((tracked.id, rank), None)

    def _check_after_finish(self, name: str, when: str) -> None:
        self._late_rows[name] += 1
        late, overlap = self._late_rows[name], self.run.config.overlap
        if late > overlap:
            self.fail(
                "after-finish",
                f"request {name} got {count(late, 'row')} after its finish was reported "
                f"{when}, and overlap is {overlap}.",
                name,
                limit=Limit("overlap"),
            )

    def _check_blocks(self, rank: Rank, used: int) -> None:
        in_flight = sum(each.blocks for each in self._given_up if each.rank == rank.index)
        if used <= rank.holder_blocks + in_flight:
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
        suspects, size = self._last_holders(rank, gone), self.run.config.block_size
        blocks = (
            NamedBlock(rank.index, entry * table.width // size)
            for table in suspects.values()
            for entry in table.entries[:_MOST_NAMED]
        )
        self.fail(
            "blocks",
            message + _suspicion(suspects),
            *gone,
            *holders,
            named=[tracked.id for tracked in suspects],
            blocks=dict.fromkeys(blocks),
            ranks=[rank.index],
            limit=Limit("num_blocks", rank.index),
        )

    def _last_holders(self, rank: Rank, gone: list[str]) -> dict[TrackedRequest, _Table]:
        """The blocks that ended requests were the last to name. The lost ones are never reused."""
        tables = {
            tracked: table
            for tracked in self.run.requests.values()
            if (table := self._tables.get((tracked.id, rank.index)))
        }
        holders: dict[int, TrackedRequest] = {}
        for tracked in sorted(tables, key=lambda each: each.last_row_at or 0):
            holders |= dict.fromkeys(tables[tracked].entries, tracked)
        suspects: dict[TrackedRequest, _Table] = {}
        ended = set(gone)
        for tracked, table in tables.items():
            held = tuple(entry for entry in table.entries if holders.get(entry) is tracked)
            if held and tracked.id in ended and len(suspects) < _MOST_NAMED:
                suspects[tracked] = _Table(held, table.width)
        return suspects

    def _check_last_request(self, tracked: TrackedRequest, report: Report) -> None:
        if report.finish == Finish.FAILED and self.run.may_fail(tracked):
            return
        if tracked.reported < tracked.request.max_tokens:
            how = f"it ended with '{report.finish}' and no token."
            self.fail("last-request", unserved(tracked, how), tracked.id)
        self.exercised |= self.run.blocks_for(tracked.furthest) >= self.run.config.num_blocks


def _suspicion(suspects: dict[TrackedRequest, _Table]) -> str:
    parts = []
    for tracked, (entries, _) in suspects.items():
        held = ", ".join(map(str, entries[:_MOST_NAMED])) + ", ..." * (len(entries) > _MOST_NAMED)
        how = "finished" if tracked.aborted_at is None else "was aborted"
        parts.append(f"[{held}] by {tracked.id}, which {how}")
    return f" No row has named these since their last holder: {'; '.join(parts)}." if parts else ""


def unserved(tracked: TrackedRequest, how: str) -> str:
    size = len(tracked.request.prompt) + tracked.request.max_tokens
    return (
        f"once drained, the engine did not serve a last request ({tracked.id}) of {size} tokens, "
        f"the largest that fits, so earlier requests may still hold blocks or seats: {how}"
    )
