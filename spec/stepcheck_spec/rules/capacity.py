"""The rule that keeps a rank within its pool."""

from collections import defaultdict
from collections.abc import Iterable
from operator import index
from typing import ClassVar

from attrs import define, field

from stepcheck_spec.facts import CheckedBatch, CheckedRow, CheckedStep
from stepcheck_spec.rules.base import Limit, Rule, count


@define(eq=False)
class _Named:
    """The slots that one rank's rows have named: whole blocks, and slots outside those."""

    blocks: set[int] = field(factory=set)
    slots: set[int] = field(factory=set)

    def add_blocks(self, blocks: Iterable[int], size: int) -> None:
        for block in set(blocks) - self.blocks:
            self.blocks.add(index(block))
            if self.slots:
                self.slots.difference_update(range(block * size, (block + 1) * size))

    def add_slots(self, slots: Iterable[int], size: int) -> None:
        if self.blocks:
            slots = (slot for slot in slots if slot // size not in self.blocks)
        self.slots.update(slots)


@define(eq=False)
class CacheCapacity(Rule):
    """The cache is never overcommitted."""

    id = "cache-capacity"
    clauses: ClassVar = {
        "address": (
            "Every position of a row has an address: the row gives `blocks` or `slots`, not both, "
            "and `write_slots`, if given, has one slot per token. "
            "An engine that hides its addresses does so in every row."
        ),
        "pool": (
            "Over the run, a rank's rows name at most `num_blocks * block_size` distinct slots."
        ),
        "hidden": (
            "With hidden addresses and no prefix cache, the positions that one batch's rows read "
            "number at most `num_blocks * block_size`."
        ),
        "free-blocks": "`free_blocks` has one count per rank, between 0 and `num_blocks`.",
    }
    exercised_when = (
        "a rank's open requests needed more than its pool, "
        "and addresses were shown or the prefix cache was off"
    )

    _hidden: bool | None = None
    _named: defaultdict[int, _Named] = field(factory=lambda: defaultdict(_Named))

    def on_batch(self, ran: CheckedBatch) -> None:
        for checked in ran.novel:
            self._check_addresses(checked)
            if checked.table is not None and (
                checked.kept < len(checked.table) or checked.row.write_slots
            ):
                self._name_slots(checked, checked.table[checked.kept :], ran.batch.rank)
        if not ran.rows or (self._hidden and self.run.config.prefix_cache):
            return
        if self._hidden:
            self._check_footprint(ran)
        pool = self.run.config.num_blocks
        if not self.exercised and self.run.ranks[ran.batch.rank].holder_blocks > pool:
            self.exercised = self._demand(ran.batch.rank) > pool

    def on_step(self, step: CheckedStep) -> None:
        config, free = self.run.config, step.record.free_blocks
        if free is None:
            return
        if len(free) != config.ranks:
            self.fail(
                "free-blocks",
                f"free_blocks is {list(free)} on {count(config.ranks, 'rank')}.",
                limit=Limit("num_blocks"),
            )
        if min(free) < 0 or max(free) > config.num_blocks:
            wrong = [rank for rank, each in enumerate(free) if not 0 <= each <= config.num_blocks]
            self.fail(
                "free-blocks",
                f"free_blocks is {list(free)}, and a pool has {config.num_blocks}.",
                limit=Limit("num_blocks", wrong[0]),
            )

    def _check_addresses(self, checked: CheckedRow) -> None:
        row, hidden = checked.row, checked.table is None
        if self._hidden is None:
            self._hidden = hidden
        if hidden != self._hidden:
            problem = f"{'hides' if hidden else 'shows'} its addresses, unlike earlier rows"
        elif row.blocks is not None and row.slots is not None:
            problem = "gives both blocks and slots"
        elif (
            checked.table is not None
            and (covered := len(checked.table) * checked.width) < checked.end
        ):
            addressed = count(covered, "position")
            problem = f"reaches position {checked.end - 1}, with addresses for {addressed}"
        elif row.write_slots is not None and len(row.write_slots) != len(row.tokens):
            slots = count(len(row.write_slots), "write slot")
            problem = f"has {count(len(row.tokens), 'token')} and {slots}"
        else:
            return
        self.fail("address", f"the row of request {row.request_id} {problem}.", row.request_id)

    def _name_slots(self, checked: CheckedRow, entries: tuple[int, ...], rank: int) -> None:
        config, named = self.run.config, self._named[rank]
        if None in entries:
            self.fail(
                "address",
                f"the table of request {checked.tracked.id} holds None.",
                checked.tracked.id,
            )
        add = named.add_slots if checked.row.blocks is None else named.add_blocks
        add(entries, config.block_size)
        named.add_slots(checked.row.write_slots or (), config.block_size)
        slots = len(named.blocks) * config.block_size + len(named.slots)
        if slots > config.num_blocks * config.block_size:
            self.fail(
                "pool",
                f"with the row of request {checked.tracked.id}, rank {rank} has named {slots} "
                f"distinct slots, and its pool is {count(config.num_blocks, 'block')} "
                f"of {config.block_size}.",
                checked.tracked.id,
                ranks=[rank],
                limit=Limit("num_blocks", rank),
            )

    def _check_footprint(self, ran: CheckedBatch) -> None:
        config = self.run.config
        positions = sum(checked.end for checked in ran.rows)
        if positions > config.num_blocks * config.block_size:
            self.fail(
                "hidden",
                f"one batch needs the KV of {positions} positions, and the pool is "
                f"{count(config.num_blocks, 'block')} of {config.block_size}.",
                *(checked.tracked.id for checked in ran.rows),
                named=(),
                limit=Limit("num_blocks", ran.batch.rank),
            )

    def _demand(self, rank: int) -> int:
        return sum(
            self.run.blocks_for(len(tracked.request.prompt) + tracked.request.max_tokens - 1)
            for tracked in self.run.ranks[rank].open.values()
            if tracked.fits
        )
