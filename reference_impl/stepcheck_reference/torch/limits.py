"""From a user's limits to a scheduler's config. What the user leaves open, the device decides.

The config should outlast a call, since a new one means a new pool: new graphs, and an empty prefix
cache. So it hardly depends on the prompts. On a GPU the pool takes all that a step leaves free.

A model with windows gets a window cache, which gives back the blocks behind them. If it also has
full layers, those take the config's pool, and the window cache has a smaller one of its own.
"""

import os
from bisect import bisect
from collections.abc import Sequence
from heapq import nlargest
from typing import NamedTuple, Self

import torch
from attrs import evolve, frozen

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.errors import FitError
from stepcheck_reference.torch.graphs import MAX_TOKENS
from stepcheck_reference.torch.pool import GIB
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config


@frozen(kw_only=True)
class Limits:
    """One rank's scheduler settings, named as in `Config`. None leaves one to the device."""

    max_batch_tokens: int | None = None
    max_batch_requests: int | None = None
    block_size: int = 16
    num_blocks: int | None = None
    prefix_cache: bool = True
    draft_tokens: int = 0
    overlap: int | None = None


class Defaults(NamedTuple):
    tokens: int
    seats: int
    overlap: int


CPU = Defaults(tokens=512, seats=64, overlap=0)
SMALL_GPU = Defaults(tokens=2048, seats=128, overlap=1)
LARGE_GPU = Defaults(tokens=8192, seats=256, overlap=1)
LARGE_GPU_BYTES = 32 * GIB

CPU_POOL_POSITIONS = 32_768
"""The least that a CPU's pool holds, memory allowing. Only the pages in use take any."""
GPU_SPARE_SHARE = 0.05
GPU_SPARE_BYTES = GIB
"""The larger of these two is left for the libraries, the graphs and fragmentation."""
LOGIT_BYTES = 12
"""A logit, and its copies with a penalty and without the suppressed tokens."""
PENALTY_BYTES = 40
"""For each position of each context that a repetition penalty goes through."""


@frozen
class Memory:
    """What one rank has, in bytes, before its pool is allocated."""

    on_gpu: bool
    free: int
    total: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type == "cuda":
            torch.cuda.empty_cache()
            return cls(True, *torch.cuda.mem_get_info(device))
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        share = total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return cls(False, share, share)

    @property
    def defaults(self) -> Defaults:
        if not self.on_gpu:
            return CPU
        return LARGE_GPU if self.total >= LARGE_GPU_BYTES else SMALL_GPU


@frozen
class Sizing:
    model: ModelConfig
    dtype: torch.dtype
    limits: Limits
    memory: Memory
    ranks: int = 1

    def config(self, lengths: Sequence[int], previous: Config | None = None) -> Config:
        """For requests of these full lengths. It is `previous` again wherever that will do."""
        limits = self.limits
        blocks = limits.num_blocks
        if blocks is None:
            blocks = self._default_blocks(lengths, previous.num_blocks if previous else 0)
        if (size := self.pool_bytes(blocks)) > self.memory.free:
            raise FitError(
                f"a pool of {blocks:,} blocks of {limits.block_size:,} takes "
                f"{size / GIB:,.1f} GiB, and there are {self.memory.free / GIB:,.1f}"
            )
        return Config(
            self._tokens,
            min(self._seats, blocks),
            limits.block_size,
            blocks,
            max_model_len=min(self.model.max_position_embeddings, blocks * limits.block_size),
            chunked_prefill=True,
            prefix_cache=limits.prefix_cache,
            overlap=self._overlap,
            draft_tokens=limits.draft_tokens,
            ranks=self.ranks,
            stop_tokens=self.model.eos_token_ids,
            caches=self._caches(blocks),
        )

    def pool_bytes(self, blocks: int) -> int:
        """Of all pools, if the config's has so many blocks."""
        model, caches = self.model, self._caches(blocks)
        layer_blocks = model.num_layers * blocks
        if caches and (own := caches[-1].num_blocks):
            layer_blocks -= sum(map(bool, model.windows)) * (blocks - own)
        values = 2 * model.num_kv_heads * model.head_size * self.limits.block_size
        return layer_blocks * values * self.dtype.itemsize

    def headroom(self) -> int:
        """The bytes to leave free on a GPU, for the largest step that the limits allow."""
        model, longest = self.model, self.model.max_position_embeddings
        heads = model.num_heads + 2 * model.num_kv_heads
        values = 3 * model.intermediate_size + 6 * model.hidden_size + 3 * heads * model.head_size
        # The graphs keep their own activations, beside those of a batch too large for them.
        tokens = min(self._tokens, self._seats * longest) + min(self._tokens, MAX_TOKENS)
        lines = min(self._tokens, self._seats * (1 + self.limits.draft_tokens))
        line_bytes = model.vocab_size * LOGIT_BYTES
        if model.repetition_penalty != 1:
            line_bytes += longest * PENALTY_BYTES
        spare = max(GPU_SPARE_BYTES, int(self.memory.total * GPU_SPARE_SHARE))
        return tokens * values * self.dtype.itemsize + lines * line_bytes + spare

    def _default_blocks(self, lengths: Sequence[int], previous: int) -> int:
        needs = [self._full_length(length) for length in nlargest(self._seats, lengths)]
        most_useful = self._seats * self._full_length(self.model.max_position_embeddings)
        if self.memory.on_gpu:
            room, wanted = self.memory.free - self.headroom(), most_useful
        elif sum(needs) <= previous:
            room, wanted = self.memory.free // 2, previous
        else:  # With a margin, so that the next call is likely to fit too.
            room = self.memory.free // 2
            wanted = max(2 * sum(needs), self._blocks_for(CPU_POOL_POSITIONS))
        fitting = bisect(range(1, min(wanted, most_useful) + 1), room, key=self.pool_bytes)
        return max(needs[0], fitting)

    def _caches(self, blocks: int) -> tuple[Cache, ...]:
        if not (span := self._span):
            return ()
        window = Cache(kind=CacheKind.WINDOW, span=span)
        if None not in self.model.windows:
            return (window,)
        # Every seat's window, across two block edges, and the prompts that are being admitted.
        admitted = self._full_length(self.model.max_position_embeddings + self._tokens)
        enough = self._seats * (self._full_length(span) + 1) + admitted
        return Cache(), evolve(window, num_blocks=min(blocks, enough))

    def _full_length(self, length: int) -> int:
        """In blocks. With a window cache, the spec also counts the tokens that may be in flight."""
        drafts = self.limits.draft_tokens
        in_flight = (self._overlap + 1) * (drafts + 1) + drafts if self._span else 0
        return self._blocks_for(length + in_flight)

    def _blocks_for(self, positions: int) -> int:
        return -(-positions // self.limits.block_size)

    @property
    def _span(self) -> int | None:
        """Of the window cache, if one would save anything."""
        model = self.model
        if model.repetition_penalty != 1 and None not in model.windows:
            return None  # The penalty needs one cache that keeps every position.
        span = max(window or 0 for window in model.layer_windows)
        return span if 0 < span < model.max_position_embeddings else None

    @property
    def _overlap(self) -> int:
        return _given(self.limits.overlap, self.memory.defaults.overlap)

    @property
    def _tokens(self) -> int:
        return _given(self.limits.max_batch_tokens, self.memory.defaults.tokens)

    @property
    def _seats(self) -> int:
        return _given(self.limits.max_batch_requests, self.memory.defaults.seats)


def _given(value: int | None, default: int) -> int:
    return default if value is None else value
