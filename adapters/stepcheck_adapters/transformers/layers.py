"""A model with sliding layers: which caches it can have, and where a row is in each.

The layers of one kind share an allocator, and the allocators take sectors from one pool. So a
sector is the suite's block. It holds more tokens of the kind that has fewer layers.
"""

from collections.abc import Sequence
from math import gcd, prod
from typing import Any

from stepcheck_adapters.rows import KernelError
from stepcheck_spec.cache_records import Cache, CacheKind, Table
from stepcheck_spec.records import Config

LAYER_TYPES = {CacheKind.FULL: "full_attention", CacheKind.WINDOW: "sliding_attention"}


def fit_caches(config: Config) -> list[Cache]:
    """One cache of each kind at most, in one pool. Without a window the model is the plain one."""
    by_kind = {cache.kind: cache for cache in config.caches if cache.kind in LAYER_TYPES}
    if CacheKind.WINDOW not in by_kind:
        return []
    pages = [_pages(config, cache) for cache in by_kind.values()]
    if config.options.get("offload_blocks"):  # No record can say that part of a sector was copied.
        pages = [1] * len(pages)
    sizes = [count // gcd(*pages) * config.block_size for count in pages]
    return [
        Cache(
            kind=cache.kind, span=cache.span, block_size=size if size > config.block_size else None
        )
        for cache, size in zip(by_kind.values(), sizes, strict=True)
    ]


def _pages(config: Config, cache: Cache) -> int:
    """How many blocks of this cache a sector holds."""
    return -(-(cache.block_size or config.block_size) // config.block_size)


def layer_types(config: Config) -> list[str]:
    """As many layers of each kind as make a sector hold that cache's block size."""
    caches = config.caches or (Cache(),)
    sector = prod(_pages(config, cache) for cache in caches)
    return [
        LAYER_TYPES[cache.kind] for cache in caches for _ in range(sector // _pages(config, cache))
    ]


def sectors_for(config: Config, length: int) -> int:
    """What a request needs of an empty pool. A window is a ring, and stops growing."""
    return sum(
        -(-min(length, cache.span or length) // (cache.block_size or config.block_size))
        for cache in config.caches or (Cache(),)
    )


def table(allocator: Any, start: int, reads: Sequence[int], writes: Sequence[int]) -> Table:
    """Follow the allocator's `update`. `reads` is empty if the batch reads nothing at all."""
    own = len(writes)
    is_ring = allocator.layer_type == LAYER_TYPES[CacheKind.WINDOW]
    if is_ring and reads:
        places = [at for at, index in enumerate(reads) if index == allocator.sentinel_index]
        if places != list(range(len(reads) - own, len(reads))):
            raise KernelError(f"a row of {own} tokens has its sentinels at {places}")
    past = len(reads or writes) - own
    if past > start or (past < start and not is_ring):
        raise KernelError(f"a row from position {start} has {past} keys before its own")
    written = [
        None if index == allocator.write_trash_index else _slot(allocator, index)
        for index in writes
    ]
    slots = [_slot(allocator, index) for index in (reads[:past] if is_ring else reads)]
    return Table(
        slots=[None] * (start - past) + slots, write_slots=written, reads_first=is_ring or not reads
    )


def _slot(allocator: Any, index: int) -> int:
    """An index is that of a key of the first layer. The rest of the block follows from it."""
    block, offset = divmod(index, int(allocator.block_physical_stride))
    page: int = allocator.tokens_per_page
    if offset >= page:
        raise KernelError(f"the index {index} of {allocator.layer_type} is not that of a key")
    return block * page + offset
