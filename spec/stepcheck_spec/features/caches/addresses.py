"""Where a row reads and writes in one attention cache, and the base of the rules that ask."""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from attrs import define, field

from stepcheck_spec.cache_records import Cache, CacheKind, State, Table
from stepcheck_spec.facts import CheckedRow
from stepcheck_spec.pools import Pools
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Rule

Place: TypeAlias = tuple[int, int]
"""A block, and an offset in it."""


class View(NamedTuple):
    """One row in one attention cache."""

    checked: CheckedRow
    at: int
    """The place of the cache in the config."""
    cache: Cache
    width: int
    table: Table

    @property
    def entries(self) -> tuple[int | None, ...]:
        return self.table.blocks or self.table.slots or ()

    @property
    def stride(self) -> int:
        """How many positions one entry addresses."""
        return 1 if self.table.blocks is None else self.width

    @property
    def reads(self) -> range:
        start = self.checked.row.start
        return range(
            self.cache.first_read(start), start if self.table.reads_first else self.checked.end
        )

    def place(self, position: int) -> Place | None:
        entries, index = self.entries, position // self.stride
        if index >= len(entries) or (entry := entries[index]) is None:
            return None
        if self.table.blocks is None:
            return entry // self.width, entry % self.width
        return entry, position % self.width

    def writes(self) -> Iterator[tuple[int, Place | None]]:
        positions = range(self.checked.row.start, self.checked.end)
        if self.table.write_slots is None:
            return ((position, self.place(position)) for position in positions)
        pairs = zip(positions, self.table.write_slots, strict=False)
        return ((at, divmod(slot, self.width)) for at, slot in pairs if slot is not None)

    def scratch(self, sampled: int, config: Config) -> range:
        """The positions that the drafter scribbles on, once the model has sampled so many."""
        first = self.checked.own_end + max(sampled - 1, 0)
        return range(first, min(first + self.table.scratch, config.max_model_len))


@define(eq=False)
class Known:
    """Which of a request's positions have been looked at, and under which table."""

    entries: tuple[int | None, ...] = ()
    span: range = range(0)

    def unseen(self, view: View) -> list[range]:
        """The positions before the row that it reads, and whose entries are new or changed."""
        first, start, stride = view.reads.start, view.checked.row.start, view.stride
        old, new, seen = self.entries, view.entries, self.span
        self.entries, self.span = new, range(first, min(view.reads.stop, view.checked.own_end))
        if not seen.start <= first < seen.stop:
            return [range(first, start)]
        end = min(seen.stop, start)
        spans = [range(end, start)]
        indices = range(first // stride, -(-end // stride))
        overlap = slice(indices.start, indices.stop)
        if new is not old and new[overlap] != old[overlap]:
            changed = (at for at in indices if new[at : at + 1] != old[at : at + 1])
            spans += [range(max(first, at * stride), min(end, (at + 1) * stride)) for at in changed]
        return spans


@define(eq=False)
class CachesRule(Rule):
    """A rule for the runs that have `caches`."""

    pools: Pools = field(init=False)

    def __attrs_post_init__(self) -> None:
        self.pools = Pools(self.run.config)

    @classmethod
    def applies(cls, config: Config) -> bool:
        return bool(config.caches)

    def views(self, checked: CheckedRow) -> Iterator[View]:
        """Only those that make sense. The others are for `cache-capacity` to charge."""
        pairs = zip(self.run.config.caches, checked.row.caches, strict=False)
        for at, (cache, table) in enumerate(pairs):
            if isinstance(table, Table) and cache.kind is not CacheKind.STATE:
                yield View(checked, at, cache, self.pools.widths[at], table)

    def states(self, checked: CheckedRow) -> Iterator[tuple[int, State]]:
        pairs = zip(self.run.config.caches, checked.row.caches, strict=False)
        for at, (cache, state) in enumerate(pairs):
            if isinstance(state, State) and cache.kind is CacheKind.STATE:
                yield at, state

    def cache_name(self, at: int) -> str:
        return f"cache {at} ({self.run.config.caches[at].kind})"
