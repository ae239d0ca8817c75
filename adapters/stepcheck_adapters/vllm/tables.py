"""The model runner's block tables, and the addresses that a row gets from them.

They only ever grow: a block that the scheduler has freed or moved stays in them. That is why the
scheduler's own tables are never asked. A write through a stale entry would not show in those.
"""

from collections.abc import Sequence
from typing import Any

from attrs import evolve
from vllm.v1.core.sched.output import SchedulerOutput

from stepcheck_adapters.vllm import states
from stepcheck_adapters.vllm.layers import width_of
from stepcheck_adapters.vllm.request_state import PlanError, RequestState
from stepcheck_spec.cache_records import Cache, CacheKind, State, Table
from stepcheck_spec.records import Config, Row

_TABLE_ALIGNMENT = 128
"""The runner rounds its tables up to so many positions."""


class Tables:
    groups: list[int]
    layout: Any
    """vLLM's `KVCacheConfig`. The executor sets both at start-up."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._caches = config.caches or (Cache(),)
        self._states = [at for at, each in enumerate(self._caches) if each.kind is CacheKind.STATE]
        self._moves_states = bool(self._states) and config.prefix_cache
        self._copies: list[tuple[int, int]] = []

    def extend(self, request: RequestState, blocks: Sequence[Sequence[int]]) -> None:
        config = self._config
        for cache, group in zip(self._caches, self.groups, strict=True):
            table = request.tables[group] = (*request.tables.get(group, ()), *blocks[group])
            room = config.max_model_len + _TABLE_ALIGNMENT
            if (
                cache.kind is not CacheKind.STATE
                and (len(table) - 1) * width_of(config, cache) >= room
            ):
                raise PlanError(f"the table of {request.id} has no room for {len(table)} blocks")

    def begin(self, plan: SchedulerOutput) -> None:
        """These come after the copies that followed the last forward pass."""
        self._copies += [(states.NOTHING, block) for block in plan.new_block_ids_to_zero or ()]
        self._copies += getattr(plan, "kv_cache_block_copies", None) or ()

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies

    def address(self, row: Row, request: RequestState, plan: SchedulerOutput) -> Row:
        if not self._config.caches:
            return evolve(row, blocks=request.tables[0])
        if self._moves_states:
            self._move(request, states.move_before(row, request, self._config.block_size))
        caches = zip(self._caches, self.groups, strict=True)
        return evolve(row, caches=[self._entry(row, request, plan, *each) for each in caches])

    def after(self, row: Row, request: RequestState, sampled: int) -> None:
        request.accepted = max(sampled, 1)
        if self._moves_states:
            self._move(request, states.move_after(row, request, self._config.block_size))

    def _entry(
        self, row: Row, request: RequestState, plan: SchedulerOutput, cache: Cache, group: int
    ) -> Table | State:
        table = request.tables[group]
        if cache.kind is CacheKind.STATE:
            return states.of_row(row, request, table, self._config, self.layout)
        blocks = [block or None for block in table]  # Block 0 is the null block.
        if not cache.lookahead:
            return Table(blocks=blocks)
        end = row.start + len(row.tokens)
        drafts = 0 if plan.skip_drafts else plan.num_spec_tokens_to_schedule
        following = request.tokens[end] if end < request.prefill_end else None
        return Table(blocks=blocks, scratch=max(0, drafts - 1), next_token=following)

    def _move(self, request: RequestState, columns: tuple[int, int] | None) -> None:
        for at in self._states if columns else ():
            table = request.tables[self.groups[at]]
            source, destination = (states.block_at(table, column) for column in columns or ())
            if destination is not None:
                self._copies.append((source or states.NOTHING, destination))
