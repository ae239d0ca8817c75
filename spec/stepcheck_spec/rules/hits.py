"""The promise that KV which is still in memory is reused, however tight the pool.

`prefix-reuse` gives up as soon as anything may have been evicted. This rule sees the evictions: a
block is lost when a row names it for other tokens. Until then it must be found.

The difficulty is to know what the engine has entered in its index. It cannot hash a token that is
still in flight, so a block counts only once some row has named it after all its tokens were
reported. And of two blocks with equal KV an engine may enter either, so neither counts.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.events import Action
from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep, TrackedRequest
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.base import NamedBlock, Rule, count
from stepcheck_spec.rules.efficiency import ends_in_an_item


@define
class _Pool:
    """What one rank's blocks hold. KV is known by the digest at its block's end."""

    contents: dict[int, int] = field(factory=dict)
    """Of each block that has been filled."""
    copies: Counter[int] = field(factory=Counter)
    doubled: set[int] = field(factory=set)
    findable: dict[int, tuple[int, str]] = field(factory=dict)
    """The block of each digest that must be found, and the request that computed it."""
    named: set[int] = field(factory=set)
    hollow: dict[int, int] = field(factory=dict)
    """The blocks that a finished request has left unfilled, each with the step of that finish."""

    def fill(self, block: int, digest: int) -> None:
        self.contents[block] = digest
        self.copies[digest] += 1
        if self.copies[digest] > 1:
            self.doubled.add(digest)
            self.findable.pop(digest, None)

    def lose(self, digests: Iterable[int]) -> None:
        for digest in digests:
            self.findable.pop(digest, None)
            self.copies[digest] -= 1
            if not self.copies[digest]:
                del self.copies[digest]
                self.doubled.discard(digest)


@define(eq=False)
class NoLostHit(Rule):
    """KV that is still in memory is reused, be it of a prompt, of output or of an aborted request.

    A whole block is *cached* from the step after a row has named it with all its tokens reported,
    until a row takes it for other tokens, another block gets the same KV, or a reset is asked for.
    With `priority`, nothing is cached while the requests could outgrow the pool, since a plan that
    was withdrawn may have evicted it unseen.
    """

    id = "no-lost-hit"
    needs = Feature.PREFIX_CACHE
    clauses: ClassVar = {
        "hit": (
            "A row that starts a request, or goes back, skips the cached blocks with which its "
            "tokens begin. It may compute its last token's block again, and one more with drafts."
        ),
        "evicted": (
            "No row takes a cached block while one lies free that holds nothing: one that no row "
            "has named, or that a request left unfilled more than `overlap` steps before."
        ),
    }
    exercised_when = "a request began with KV that was still in memory, in rows that give `blocks`"

    _pools: defaultdict[int, _Pool] = field(factory=lambda: defaultdict(_Pool))
    _entered: dict[TrackedRequest, int] = field(factory=dict)
    """How many of each request's blocks its rows have vouched for."""
    _taken: dict[int, tuple[int, CheckedRow]] = field(factory=dict)
    """The filled blocks that the batch at hand takes, each with its digest and its taker."""

    def on_action(self, action: Action) -> None:
        for pool in self._pools.values() if isinstance(action, CacheReset) else ():
            self._doubt(pool)

    def on_batch(self, ran: CheckedBatch) -> None:
        config = self.run.config
        if not (config.prefix_cache and ran.rows):
            return
        pool, rows = self._pools[ran.batch.rank], [row for row in ran.rows if row.row.blocks]
        if config.priority and self.run.ranks[ran.batch.rank].holder_blocks > config.num_blocks:
            self._doubt(pool)
        pool.lose([pool.contents.pop(to) for _, to in ran.batch.copies if to in pool.contents])
        self._taken = {}
        for checked in rows:
            if not checked.steady or checked.tracked.last_row_at != self.run.step - 1:
                self._take_blocks(pool, checked)
        for checked in rows:
            tracked, start = checked.tracked, checked.row.start
            if not tracked.furthest or start < tracked.latest_end:
                self._check_hit(pool, checked)
            if not checked.steady and start != tracked.latest_end:
                self._entered[tracked] = start // config.block_size
        self._check_evictions(pool)

    def on_answer(self, ran: CheckedBatch) -> None:
        if not (self.run.config.prefix_cache and ran.rows):
            return
        pool, size = self._pools[ran.batch.rank], self.run.config.block_size
        for checked in ran.rows:
            if not (table := checked.row.blocks):
                continue
            tracked, digests = checked.tracked, checked.tracked.history.digests
            written = checked.own_end + len(ran.results[checked.index].tokens) - 1
            for index in range(checked.row.start // size, min(written // size, len(table))):
                pool.fill(table[index], digests[(index + 1) * size - 1])
            known = min(checked.own_end, tracked.history.settled) // size
            if known > self._entered.get(tracked, 0):
                self._vouch(pool, tracked, table[:known])
        pool.lose(digest for digest, _ in self._taken.values())

    def on_step(self, step: CheckedStep) -> None:
        for report in step.finishes if self._pools else ():
            if (tracked := report.tracked) and tracked.aborted_at is None:
                pool = self._pools[tracked.request.rank]
                unfilled = (set(tracked.table) & pool.named).difference(pool.contents)
                if tracked.last_row_at == self.run.step:  # Or they may be another's by now.
                    pool.hollow |= dict.fromkeys(unfilled, self.run.step)

    def on_forget(self, tracked: TrackedRequest) -> None:
        self._entered.pop(tracked, None)

    def _doubt(self, pool: _Pool) -> None:
        """Nothing that it now holds need be found, nor be free."""
        pool.findable.clear()
        pool.hollow.clear()

    def _take_blocks(self, pool: _Pool, checked: CheckedRow) -> None:
        for block in (checked.table or ())[checked.row.start // self.run.config.block_size :]:
            pool.named.add(block)
            pool.hollow.pop(block, None)
            if block in pool.contents:
                self._taken[block] = pool.contents.pop(block), checked

    def _vouch(self, pool: _Pool, tracked: TrackedRequest, table: Sequence[int]) -> None:
        for block in table[self._entered.get(tracked, 0) :]:
            digest = pool.contents.get(block)
            if digest is not None and digest not in pool.doubled:
                pool.findable[digest] = block, tracked.id
        self._entered[tracked] = len(table)

    def _check_hit(self, pool: _Pool, checked: CheckedRow) -> None:
        tracked, size = checked.tracked, self.run.config.block_size
        owners = []
        for digest in tracked.history.digests[size - 1 : tracked.history.settled - 1 : size]:
            block, owner = pool.findable.get(digest, (None, ""))
            if block is None or (block in self._taken and self._taken[block][1] is not checked):
                break
            owners.append(owner)
        due = (len(owners) - bool(self.run.config.draft_tokens)) * size
        if owners and ends_in_an_item(self.run, tracked, owners[-1], len(owners) * size, due):
            return
        self.exercised |= due > 0
        if checked.row.start < due:
            owner = owners[checked.row.start // size]
            self.fail(
                "hit",
                f"request {tracked.id} computed from position {checked.row.start}, although the KV "
                f"of its first {count(due, 'token')} was still in memory, as {owner} had left it.",
                owner,
                tracked.id,
            )

    def _check_evictions(self, pool: _Pool) -> None:
        config = self.run.config
        for block, (digest, taker) in self._taken.items():
            if digest not in pool.findable:
                continue
            ages = ((each, self.run.step - since) for each, since in pool.hollow.items())
            spare = [each for each, age in ages if age > config.overlap][:1]
            if spare or len(pool.named) < config.num_blocks:
                name, owner = taker.tracked.id, pool.findable[digest][1]
                instead = f"block {spare[0]}" if spare else "a block that was never used"
                rank = taker.tracked.request.rank
                self.fail(
                    "evicted",
                    f"request {name} evicted the KV that {owner} had left in block {block}, while "
                    f"{instead} lay free and held nothing.",
                    owner,
                    name,
                    blocks=[NamedBlock(rank, each) for each in (block, *spare)],
                )
