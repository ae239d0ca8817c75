"""Promises against waste: the tokens come out right, but at a needless cost.

The promises in `efficiency` hold only while the pool is ample. These hold under pressure too, which
is when such bugs occur.
"""

from collections import defaultdict
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, Rank, TrackedRequest
from stepcheck_spec.records import TOKEN_IDS, Config, Feature, Kind
from stepcheck_spec.rules.base import Limit, Rule, count


@define(eq=False)
class NoNeedlessRow(Rule):
    """No row is spent on a request that is sure to end."""

    id = "no-needless-row"
    needs = Feature.OVERLAP
    clauses: ClassVar = {
        "sure": (
            "A request gets no row at a new position once its reported tokens, with one for each "
            "of its results in flight, reach `max_tokens`."
        )
    }
    exercised_when = "a step ended with a request's last result in flight"

    _accepted: defaultdict[TrackedRequest, dict[int, int]] = field(
        factory=lambda: defaultdict(dict)
    )
    """The drafts that each result accepted, by where it ends. Nobody can count on those."""

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.rows if self.run.config.overlap else ():
            tracked = checked.tracked
            if checked.row.start >= tracked.furthest and self._is_sure_to_end(tracked):
                self.fail(
                    "sure",
                    f"request {tracked.id} got another row, although its results in flight were "
                    f"sure to reach max_tokens {tracked.request.max_tokens}.",
                    tracked.id,
                )

    def on_answer(self, ran: CheckedBatch) -> None:
        for checked in ran.novel if self.run.config.overlap else ():
            if accepted := len(ran.results[checked.index].tokens) - 1:
                ends, settled = self._accepted[checked.tracked], checked.tracked.history.settled
                ends[checked.own_end + accepted + 1] = accepted
                for end in [end for end in ends if end <= settled]:
                    del ends[end]

    def on_step(self, step: CheckedStep) -> None:
        if self.run.config.overlap and not self.exercised:
            self.exercised = any(map(self._is_sure_to_end, self.run.open.values()))

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._accepted.pop(tracked, None)

    def _is_sure_to_end(self, tracked: TrackedRequest) -> bool:
        if (left := tracked.tokens_left) > 0:
            return False
        ends, settled = self._accepted.get(tracked, {}), tracked.history.settled
        return left + sum(accepted for end, accepted in ends.items() if end > settled) <= 0


@define(eq=False)
class NoSkippedRequest(Rule):
    """A decode that has all it needs does not miss a step."""

    id = "no-skipped-request"
    clauses: ClassVar = {
        "skipped": (
            "A decoding request misses no step in which its rank runs other rows, in no `prefill` "
            "batch, with a seat and the budget for a token and all its drafts to spare. That is "
            "judged by its next row, which must show that it had kept its blocks and needed no "
            "more. A result in flight excuses it only near `max_model_len`, or until the engine "
            "has run some request ahead of one."
        )
    }
    exercised_when = "a rank with no `caches` decoded two requests that could outgrow its pool"

    _decoding: defaultdict[int, set[TrackedRequest]] = field(factory=lambda: defaultdict(set))
    """For each rank, the requests whose latest row sampled a new token."""
    _missed: dict[TrackedRequest, int] = field(factory=dict)
    _runs_ahead: bool = False

    @classmethod
    def applies(cls, config: Config) -> bool:
        return not config.caches

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.rows if self._missed else ():
            step = self._missed.pop(checked.tracked, None)
            if step is not None and self._had_its_blocks(checked):
                name = checked.tracked.id
                self.fail(
                    "skipped",
                    f"request {name} missed step {step}, although it had its blocks, and the "
                    "batch had a seat and budget to spare.",
                    name,
                    moments=[(name, step)],
                )
        if self.run.config.overlap and not self._runs_ahead:
            self._runs_ahead = any(row.own_end > row.tracked.history.settled for row in ran.rows)

    def on_answer(self, ran: CheckedBatch) -> None:
        decoding = self._decoding[ran.batch.rank]
        for checked in ran.novel:
            if checked.tracked.fresh_from is None or checked.tracked.ended:
                decoding.discard(checked.tracked)
            else:
                decoding.add(checked.tracked)

    def on_step(self, step: CheckedStep) -> None:
        now = self.run.step
        for rank in self.run.ranks:
            decoding = self._decoding[rank.index]
            if rank.rows > 1 and rank.holder_blocks > self.run.config.num_blocks:
                self.exercised |= len(decoding) > 1 and self._could_tell(rank.batches[0])
            for tracked in [each for each in decoding if each.last_row_at != now]:
                if tracked.ended:
                    decoding.discard(tracked)
                    self._missed.pop(tracked, None)
                elif self._had_room(rank) and not self._may_wait(tracked):
                    self._missed.setdefault(tracked, now)

    def _could_tell(self, ran: CheckedBatch) -> bool:
        """Only a row with addresses, and with room in its last block, shows that it had them."""
        size = self.run.config.block_size
        return any(each.table and (each.row.blocks or size > 1) for each in ran.rows)

    def _had_room(self, rank: Rank) -> bool:
        config = self.run.config
        return (
            0 < rank.rows < config.max_batch_requests
            and rank.tokens + 1 + config.draft_tokens <= config.max_batch_tokens
            and all(ran.batch.kind != Kind.PREFILL for ran in rank.batches)
        )

    def _may_wait(self, tracked: TrackedRequest) -> bool:
        config = self.run.config
        ahead = (config.overlap + 1) * (config.draft_tokens + 1)
        is_near_the_end = tracked.furthest + ahead >= config.max_model_len
        return self.run.may_wait(tracked, runs_ahead=self._runs_ahead and not is_near_the_end)

    def _had_its_blocks(self, checked: CheckedRow) -> bool:
        tracked, start, config = checked.tracked, checked.row.start, self.run.config
        may_be_a_hit = config.prefix_cache and start % config.block_size == 0
        if start < tracked.furthest or may_be_a_hit or checked.kept < len(tracked.table):
            return False
        now, before = (len(table or ()) * checked.width for table in (checked.table, tracked.table))
        return now > 0 and self.run.blocks_for(now) == self.run.blocks_for(before)


@define(eq=False)
class NoStaleDrafts(Rule):
    """A row verifies the drafts that were meant for it."""

    id = "no-stale-drafts"
    needs = Feature.DRAFTS
    clauses: ClassVar = {
        "stale": (
            "Each draft of a row is the one that the model proposed for that request at that "
            "position, after its whole prompt, or else is padding: a number below 2."
        )
    }
    exercised_when = "a row had a draft that was no padding"

    _proposed: defaultdict[TrackedRequest, dict[int, tuple[int, ...]]] = field(
        factory=lambda: defaultdict(dict)
    )
    """By the position of the first draft."""

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.novel if self.run.config.draft_tokens else ():
            tracked, first = checked.tracked, checked.own_end
            drafts = checked.row.tokens[first - checked.row.start :]
            proposed = self._proposed[tracked].get(first, ())
            for index, draft in enumerate(drafts):
                if draft < TOKEN_IDS.start:
                    continue
                self.exercised = True
                if proposed[index : index + 1] != (draft,):
                    self.fail(
                        "stale",
                        f"request {tracked.id} carried the drafts {list(drafts)} from position "
                        f"{first}, where the model had proposed {list(proposed) or 'none'}.",
                        tracked.id,
                    )

    def on_answer(self, ran: CheckedBatch) -> None:
        for checked in ran.rows if self.run.config.draft_tokens else ():
            tracked, result = checked.tracked, ran.results[checked.index]
            if checked.own_end >= len(tracked.request.prompt):
                proposed, settled = self._proposed[tracked], tracked.history.settled
                for first in [first for first in proposed if first < settled]:
                    del proposed[first]
                proposed[checked.own_end + len(result.tokens)] = result.drafts

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._proposed.pop(tracked, None)


class TableWidth(Rule):
    """No table is wider than those that a worker keeps."""

    id = "table-width"
    clauses: ClassVar = {
        "wide": "A row's table covers no more whole blocks than `max_model_len` needs."
    }
    exercised_when = "a row reached the last block that `max_model_len` needs"

    def on_batch(self, ran: CheckedBatch) -> None:
        config = self.run.config
        most = self.run.blocks_for(config.max_model_len)
        for checked in ran.novel:
            blocks = self.run.blocks_for(len(checked.table or ()) * checked.width)
            self.exercised |= blocks == most
            if blocks > most:
                self.fail(
                    "wide",
                    f"the table of request {checked.tracked.id} has {blocks} blocks, and "
                    f"max_model_len {config.max_model_len} needs {count(most, 'block')}.",
                    checked.tracked.id,
                    limit=Limit("max_model_len"),
                )
