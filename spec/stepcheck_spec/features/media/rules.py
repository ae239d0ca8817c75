"""What `media` adds to four rules, and the promise not to encode an item twice."""

from collections import defaultdict
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.features.media.items import Sizes
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.base import Limit, Rule


class _MediaRule(Rule):
    def sizes(self, ids: tuple[str, ...]) -> list[tuple[str, int]]:
        known = self.run.amendment(Sizes).of
        return [(id, known[id]) for id in ids if id in known]

    def owners(self, ran: CheckedBatch) -> list[str]:
        return [checked.tracked.id for checked in ran.rows if checked.tracked.request.media]


def _item_cut_by(checked: CheckedRow) -> Item | None:
    media, end = checked.tracked.request.media, checked.end
    return next((item for item in media if item.offset < end and item.is_cut_at(end)), None)


def _sum(sizes: list[tuple[str, int]]) -> str:
    return " + ".join(f"{size} for {id}" for id, size in sizes)


class ItemShape(_MediaRule):
    """With `media`"""

    id = "batch-shape"
    clauses: ClassVar = {
        "item": "An encoded id belongs to a submitted request.",
        "whole-item": (
            "With `whole_items`, a row that covers one of an item's positions reaches its last."
        ),
    }

    def on_batch(self, ran: CheckedBatch) -> None:
        for id in ran.batch.encodes:
            if not self.sizes((id,)):
                self.fail("item", f"a batch encodes {id!r}, which no request has.", items=[id])
        for checked in ran.novel if self.run.config.whole_items else ():
            item, name = _item_cut_by(checked), checked.tracked.id
            if item and item.positions(checked.row.start, checked.end):
                self.fail(
                    "whole-item",
                    f"the row of request {name} stops after position {checked.end - 1}, within "
                    f"item {item.id}, and items must stay whole.",
                    name,
                    items=[item.id],
                )


class EncoderBudget(_MediaRule):
    """With `media`"""

    id = "token-budget"
    clauses: ClassVar = {"encoder": "A batch encodes at most `encoder_budget`."}

    def on_batch(self, ran: CheckedBatch) -> None:
        if ran.batch.encodes and (budget := self.run.config.encoder_budget):
            sizes = self.sizes(ran.batch.encodes)
            if (total := sum(size for _, size in sizes)) > budget:
                message = f"a batch encodes {total} ({_sum(sizes)}), and the budget is {budget}."
                self.fail(
                    "encoder",
                    message,
                    *self.owners(ran),
                    named=(),
                    limit=Limit("encoder_budget", ran.batch.rank),
                    items=[id for id, _ in sizes],
                )


@define(eq=False)
class EncoderCapacity(_MediaRule):
    """With `media`"""

    id = "cache-capacity"
    clauses: ClassVar = {
        "encoder": "After a batch's encodes, its rank holds at most `encoder_cache`."
    }

    _held: defaultdict[int, dict[str, int]] = field(factory=lambda: defaultdict(dict))

    def on_batch(self, ran: CheckedBatch) -> None:
        batch, limit = ran.batch, self.run.config.encoder_cache
        if not (limit and (batch.drops or batch.encodes)):
            return
        held = self._held[batch.rank]
        for id in batch.drops:
            held.pop(id, None)
        held.update(self.sizes(batch.encodes))
        if (total := sum(held.values())) > limit:
            self.fail(
                "encoder",
                f"rank {batch.rank} holds encodings of {total} ({_sum([*held.items()])}), and its "
                f"encoder cache has room for {limit}.",
                *self.owners(ran),
                named=(),
                ranks=[batch.rank],
                limit=Limit("encoder_cache", batch.rank),
                items=held,
            )


@define(eq=False)
class Encodings(_MediaRule):
    """With `media`"""

    id = "kv-integrity"
    clauses: ClassVar = {
        "encoding": (
            "Every item with a position in a row, or within `lookahead` after it, has an encoding "
            "on that rank, made since the last reset and not dropped."
        )
    }

    _lost: dict[tuple[int, str], str | None] = field(factory=dict)
    """By rank and id: what has become of an encoding, or None while it is good."""

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset) and action.voided:
            stale = f"predates the cache reset before step {self.run.step}"
            self._lost = {key: fate or stale for key, fate in self._lost.items()}

    def on_batch(self, ran: CheckedBatch) -> None:
        rank = ran.batch.rank
        for id in ran.batch.drops:
            if (rank, id) in self._lost:
                self._lost[rank, id] = f"was dropped at step {self.run.step}"
        for id in ran.batch.encodes:
            self._lost[rank, id] = None
        for checked in ran.novel:
            row, name = checked.row, checked.tracked.id
            for item in checked.tracked.request.media:
                fate = self._lost.get((rank, item.id), "was never made")
                if fate and (needs := item.positions(row.start, checked.end + row.lookahead)):
                    self.fail(
                        "encoding",
                        f"request {name} needed item {item.id} for position {needs[0]}, and its "
                        f"encoding {fate}.",
                        name,
                        items=[item.id],
                    )


@define(eq=False)
class EncodeOnce(_MediaRule):
    """An encoding outlasts the chunks of its item."""

    id = "encode-once"
    needs = Feature.MEDIA
    clauses: ClassVar = {
        "dropped": (
            "While the requests that may hold blocks fit the pool at full length, and no reset is "
            "asked for, an encoding is not dropped between two consecutive rows of a request that "
            "meet inside its item."
        )
    }
    exercised_when = "two consecutive rows of a request met inside an item"

    _within: dict[TrackedRequest, str] = field(factory=dict)
    """The item in which each request's latest row stopped."""
    _dropped: dict[TrackedRequest, int] = field(factory=dict)

    def on_action(self, action: Action) -> None:
        if isinstance(action, CacheReset):
            self._within.clear()

    def on_batch(self, ran: CheckedBatch) -> None:
        self._excuse()
        for tracked, id in self._within.items():
            if id in ran.batch.drops and tracked.request.rank == ran.batch.rank:
                self._dropped[tracked] = self.run.step
        for checked in ran.novel:
            if checked.tracked.request.media:
                self._check(checked)

    def on_step(self, step: CheckedStep) -> None:
        self._excuse()

    def _check(self, checked: CheckedRow) -> None:
        tracked = checked.tracked
        id, step = self._within.pop(tracked, None), self._dropped.pop(tracked, None)
        if item := _item_cut_by(checked):
            self._within[tracked] = item.id
        if id is not None and checked.row.start == tracked.latest_end:
            self.exercised = True
            if step is not None:
                self.fail(
                    "dropped",
                    f"the encoding of item {id} was dropped at step {step}, while request "
                    f"{tracked.id} was part way through it.",
                    tracked.id,
                    items=[id],
                )

    def _excuse(self) -> None:
        """A request that may have been preempted has no claim."""
        for tracked in list(self._within):
            rank = self.run.ranks[tracked.request.rank]
            if tracked.ended or rank.holder_blocks > self.run.config.num_blocks:
                del self._within[tracked]
                self._dropped.pop(tracked, None)
