"""Promises about how batches are filled."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedStep, Rank, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Feature, Finish, Kind
from stepcheck_spec.rules.base import Rule, count


class SinglePhase(Rule):
    """A batch prefills or decodes, never both."""

    id = "single-phase"
    clauses: ClassVar = {"unmixed": "No batch has both a prefill row and a decode row."}
    exercised_when = (
        "a rank ran a prefill row while it had a request decoding, with no prefix cache"
    )

    def on_batch(self, ran: CheckedBatch) -> None:
        if ran.prefill is None:
            return
        if ran.decode:
            prefills, decodes = ran.prefill.tracked.id, ran.decode.tracked.id
            message = f"one batch prefills request {prefills} and decodes request {decodes}."
            self.fail("unmixed", message, prefills, decodes)
        if not self.exercised and not self.run.config.prefix_cache:
            requests = self.run.ranks[ran.batch.rank].open.values()
            self.exercised = any(
                tracked.prefilled and tracked is not ran.prefill.tracked for tracked in requests
            )


@define(eq=False)
class DecodeFirst(Rule):
    """A prompt never takes the place of a decode."""

    id = "decode-first"
    clauses: ClassVar = {
        "displaced": (
            "While the requests that may hold blocks fit the pool at full length, a step with a "
            "prefill row leaves out no request whose next row is a decode, unless that request had "
            "a row in the last `overlap` steps, or the other decodes left it no seat or budget."
        ),
    }
    exercised_when = (
        "a step had both a prefill row and a decode row, while the pool held every request at "
        "full length"
    )

    _displaced: dict[str, tuple[str, int]] = field(factory=dict)

    def on_batch(self, ran: CheckedBatch) -> None:
        # Only its next row shows that a request was decoding, and had not been preempted.
        for checked in ran.rows if self._displaced else ():
            by, step = self._displaced.pop(checked.tracked.id, (None, 0))
            if by is not None and checked.phase is Kind.DECODE:
                name = checked.tracked.id
                message = f"request {name} was ready to decode at step {step}, but {by} prefilled."
                self.fail("displaced", message, name, by, moments=[(name, step), (by, step)])

    def on_step(self, step: CheckedStep) -> None:
        if step.quiet or self.run.config.prefix_cache:
            return
        for rank in self.run.ranks:
            prefill = next((ran.prefill for ran in rank.batches if ran.prefill), None)
            if prefill is None or rank.holder_blocks > self.run.config.num_blocks:
                continue
            if self.run.has_another_limit(rank):
                continue
            self.exercised |= any(ran.decode for ran in rank.batches)
            if self._room_for_a_decode(rank):
                for tracked in _left_out(self.run, rank):
                    self._displaced.setdefault(tracked.id, (prefill.tracked.id, self.run.step))

    def _room_for_a_decode(self, rank: Rank) -> bool:
        config = self.run.config
        decodes = 1 + sum(
            checked.phase is not Kind.PREFILL for ran in rank.batches for checked in ran.rows
        )
        tokens = decodes * (1 + config.draft_tokens)
        return decodes <= config.max_batch_requests and tokens <= config.max_batch_tokens


class WorkConserving(Rule):
    """Nothing waits while there is room for everything."""

    id = "work-conserving"
    clauses: ClassVar = {
        "idle": (
            "If the requests that may hold blocks fit the seats, and the pool at full length, and "
            "the budget has room for the next row of each request left out, then none is left out, "
            "unless it had a row or was submitted in the last `overlap` steps. That row is taken "
            "with every draft, and with no prefix hit."
        ),
    }
    exercised_when = "two or more open requests fitted the seats and the pool"

    def on_step(self, step: CheckedStep) -> None:
        config = self.run.config
        for rank in self.run.ranks:
            if (
                len(rank.holders) > config.max_batch_requests
                or rank.holder_blocks > config.num_blocks
            ):
                continue
            left_out = _left_out(self.run, rank)
            if self.exercised and not left_out:
                continue
            if not all(tracked.fits for tracked in rank.open.values()):
                continue
            if self.run.has_another_limit(rank):
                continue
            self.exercised |= len(rank.open) > 1
            if not left_out:
                continue
            rowless = (
                tracked for tracked in rank.open.values() if tracked.last_row_at != self.run.step
            )
            longest = max(len(tracked.history.tokens) for tracked in rowless)
            room = config.max_batch_tokens - rank.tokens
            may_be_cut = config.chunked_prefill and not config.whole_items
            if (1 if may_be_cut else longest) + config.draft_tokens <= room:
                name = left_out[0].id
                self.fail(
                    "idle",
                    f"request {name} did not run, with a seat, its blocks "
                    f"and {count(room, 'token')} of the budget to spare.",
                    name,
                )


def _left_out(run: Ledger, rank: Rank) -> list[TrackedRequest]:
    """The requests that wanted a row in this step, and that its planner had heard of."""
    return [
        tracked
        for tracked in rank.open.values()
        if tracked.last_row_at != run.step
        and run.steps_since(tracked.submitted_at) >= run.config.overlap
        and not run.may_wait(tracked)
    ]


def ends_in_an_item(run: Ledger, tracked: TrackedRequest, owner: str, *ends: int) -> bool:
    """Of the request that would hit, or of the one that left the KV."""
    both = filter(None, (tracked, run.requests.get(owner)))
    return any(each.has_an_item_across(end) for each in both for end in ends)


@define(eq=False)
class PrefixReuse(Rule):
    """The prefix cache hits when it can."""

    id = "prefix-reuse"
    needs = Feature.PREFIX_CACHE
    clauses: ClassVar = {
        "hit": (
            "With the prefix cache on, and while all the requests that a rank was ever given fit "
            "its pool at full length, a request's first row skips the whole blocks that it shares "
            "with the prompt of one that was served, before it was "
            "submitted and since a reset was last asked for. "
            "It may compute its last token's block again, and one more with drafts."
        ),
    }
    exercised_when = "a prompt began like one that had been served, and nothing had to be evicted"

    _blocks_ever: Counter[int] = field(factory=Counter)
    _cached: defaultdict[int, dict[int, str]] = field(factory=lambda: defaultdict(dict))
    """For each rank, the digests at the block edges of served prompts, and whose they are."""
    _due: dict[str, tuple[int, str]] = field(factory=dict)
    _submitted_at_reset: int = 0

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset):
            self._cached.clear()
            self._due.clear()
            self._submitted_at_reset = self.run.submitted

    def on_submit(self, tracked: TrackedRequest) -> None:
        config, rank = self.run.config, tracked.request.rank
        self._blocks_ever[rank] += tracked.full_blocks
        if not self._is_ample(rank):
            return
        units, owner = self._shared(tracked, self._cached[rank])
        shared, due = units * self._unit, (units - bool(config.draft_tokens)) * self._unit
        if due > 0 and not ends_in_an_item(self.run, tracked, owner, shared, due):
            self._due[tracked.id] = due, owner

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.rows if self._due else ():
            tokens, owner = self._due.pop(checked.tracked.id, (0, ""))
            if not tokens or not self._is_ample(ran.batch.rank):
                continue
            self.exercised = True
            if checked.row.start < tokens:
                self.fail(
                    "hit",
                    f"request {checked.tracked.id} started at position {checked.row.start}, "
                    f"although it shares {count(tokens, 'token')} with {owner} "
                    "and nothing had to be evicted.",
                    owner,
                    checked.tracked.id,
                )

    def on_step(self, step: CheckedStep) -> None:
        for report in step.finishes:
            tracked = report.tracked
            if tracked is None or report.finish not in (Finish.STOP, Finish.LENGTH):
                continue
            served = tracked.fits and tracked.aborted_at is None
            if (
                served
                and tracked.serial >= self._submitted_at_reset
                and self._is_ample(tracked.request.rank)
            ):
                left = dict.fromkeys(self._left_by(tracked), tracked.id)
                self._cached[tracked.request.rank].update(left)

    def _is_ample(self, rank: int) -> bool:
        return (
            self.run.config.prefix_cache and self._blocks_ever[rank] <= self.run.config.num_blocks
        )

    @property
    def _unit(self) -> int:
        return self.run.config.block_size

    def _left_by(self, tracked: TrackedRequest) -> Sequence[int]:
        return self._edges(tracked, len(tracked.request.prompt))

    def _shared(self, tracked: TrackedRequest, cached: dict[int, str]) -> tuple[int, str]:
        """How many units a new request must find, and who left the last of them."""
        edges = self._edges(tracked, len(tracked.request.prompt) - 1)
        owners = [cached[digest] for digest in edges if digest in cached]
        return len(owners), owners[-1] if owners else ""

    def _edges(self, tracked: TrackedRequest, length: int) -> Sequence[int]:
        return tracked.history.digests[self._unit - 1 : length : self._unit]
