"""Engines with several caches, which keep them otherwise than the reference does."""

from collections import Counter
from dataclasses import dataclass, field
from math import ceil

from attrs import evolve

from stepcheck import Cache, Profile, State, Table
from tests.unusual.base import FEATURES, Paged, Pool

_FEATURES = FEATURES - {"prefix_cache", "namespace"} | {
    *("sliding_window", "local_attention", "recurrent_state", "drafter_cache")
}


@dataclass
class Layer:
    """A job's part of one cache."""

    held: dict = field(default_factory=dict)
    table: dict = field(default_factory=dict)
    """It keeps the ids of the blocks that were given back, as a worker's table does."""
    starts: list = field(default_factory=list)
    states: dict = field(default_factory=dict)


class Layered(Paged):
    """Takes blocks row by row, leaves stale ids in its tables, and never saves a state in place."""

    profile = Profile(features=_FEATURES, promises={"window-release"})

    @classmethod
    def fit(cls, config):
        config = evolve(config, caches=config.caches or [Cache(), Cache(kind="window", span=3)])
        while cls.largest_request(evolve(config, chunked_prefill=True, max_model_len=2)) < 2:
            own = [evolve(c, num_blocks=c.num_blocks and c.num_blocks + 1) for c in config.caches]
            config = evolve(config, num_blocks=config.num_blocks + 1, caches=own)
        return config

    def __init__(self, config, executor):
        super().__init__(config, executor)
        self.homes = [
            [
                Pool(range(10**6 * at, 10**6 * at + cache.num_blocks)) if cache.num_blocks else pool
                for at, cache in enumerate(config.caches, 1)
            ]
            for pool in self.pools
        ]

    def layers(self, job):
        return zip(self.config.caches, job.pages, self.homes[job.request.rank], strict=False)

    def resume(self, job):
        job.pages = [Layer() for _ in self.config.caches]

    def reserve(self, job, length, victims):
        needs, missing = Counter(), []
        for cache, layer, pool in self.layers(job):
            wanted = self.wanted(cache, layer, job.computed, length)
            pool.drop([layer.held.pop(index) for index in list(layer.held) if index < wanted.start])
            new = [(layer, pool, index) for index in wanted if index not in layer.held]
            needs[pool] += len(new)
            missing += new
        while any(len(pool.free) < need for pool, need in needs.items()):
            if not self.make_room(victims):
                return False
        for layer, pool, index in missing:
            layer.held[index] = layer.table[index] = pool.take()
        return True

    def release(self, job):
        for _, layer, pool in self.layers(job):
            pool.drop(list(layer.held.values()))
        job.pages = []
        super().release(job)

    def wanted(self, cache, layer, start, end):
        """The places in its table that must have a block."""
        if cache.kind == "state":
            return range(2 + self.config.draft_tokens)
        size, first = self.size(cache), self.first_kept(cache, layer, start)
        return range(first // size, ceil((end + self.scratch(cache)) / size))

    def first_kept(self, cache, layer, start):
        if cache.kind == "window":
            return max(0, start + 1 - cache.span)
        return start // cache.span * cache.span if cache.span else 0

    def address(self, job, row):
        entries = []
        for cache, layer, _ in self.layers(job):
            layer.starts.append(row.start)
            entry = self.state if cache.kind == "state" else self.table
            entries.append(entry(cache, layer, row))
        return evolve(row, caches=entries)

    def table(self, cache, layer, row):
        return Table(blocks=list(layer.table.values()), scratch=self.scratch(cache))

    def state(self, cache, layer, row):
        read, end = layer.states.get(row.start), row.start + len(row.tokens)
        others = [block for block in layer.held.values() if block != read]
        layer.states = dict(zip(range(end - row.num_drafts, end + 1), others, strict=False))
        return State(read=read, writes=layer.states.items())

    def size(self, cache):
        return cache.block_size or self.config.block_size

    def scratch(self, cache):
        return cache.lookahead * self.config.draft_tokens

    def longest(self):
        return self.largest_request(self.config)

    def step(self):
        pools = zip(self.config.caches, zip(*self.homes, strict=True), strict=True)
        step = super().step()
        own = [[len(pool.free) for pool in ranks] for cache, ranks in pools if cache.num_blocks]
        return evolve(step, own_free_blocks=own)


class LateRelease(Layered):
    """Keeps what a window has passed for as long as `window-release` allows."""

    def first_kept(self, cache, layer, start):
        recent = [*layer.starts, start][-self.profile.patience + 1 :]
        return super().first_kept(cache, layer, recent[0])


class SeparatePools(Layered):
    """Gives every cache a pool of its own, and says nothing of the config's."""

    @classmethod
    def fit(cls, config):
        config = super().fit(config)
        caches = [evolve(c, num_blocks=c.num_blocks or config.num_blocks) for c in config.caches]
        return evolve(config, caches=caches)

    def free_blocks(self):
        return None


class Ring(Layered):
    """Keeps a window in a ring, which it reads before it writes. A long row discards its start."""

    profile = evolve(Layered.profile, features=_FEATURES - {"drafter_cache"})

    def circumference(self, cache):
        return max(1, cache.span - 1 + self.config.draft_tokens)

    def wanted(self, cache, layer, start, end):
        if cache.kind != "window":
            return super().wanted(cache, layer, start, end)
        return range(ceil(min(end, self.circumference(cache)) / self.size(cache)))

    def table(self, cache, layer, row):
        if cache.kind != "window":
            return super().table(cache, layer, row)
        size, around = self.size(cache), self.circumference(cache)
        end = row.start + len(row.tokens)
        slots = [layer.held[at % around // size] * size + at % around % size for at in range(end)]
        writes = [slots[at] if at >= end - around else None for at in range(row.start, end)]
        return Table(slots=slots[: row.start], write_slots=writes, reads_first=True)
