"""Which of a scheduler's caches holds which of a model's layers.

A layer goes to the cache with the shortest span that covers its window. So a window layer also runs
on a full cache, which only wastes memory. Caches of one span take their layers in turn.
"""

import math

from attrs import frozen

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.errors import ModelError
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config


@frozen
class CacheLayout:
    place: int | None
    """Among a row's caches. None if the config lists none, and a row has its own addresses."""
    span: int | None
    """How many positions a row has addresses for, up to each of its tokens. None means all."""
    block_size: int
    num_blocks: int
    """Of its pool."""
    pool: int | None
    """The place of the cache that owns it, or None for the config's."""
    layers: tuple[int, ...]


def lay_out(model: ModelConfig, config: Config) -> list[CacheLayout]:
    """The caches that get a layer, with the longest span first."""
    caches = config.caches or (Cache(),)
    for cache in caches:
        if cache.kind not in (CacheKind.FULL, CacheKind.WINDOW):
            raise ModelError(f"the executor cannot run a {cache.kind} cache, only full and window")
        if cache.lookahead:
            raise ModelError("the executor cannot run a lookahead cache: its drafter keeps no KV")

    spans = [cache.span or math.inf for cache in caches]
    layers: list[list[int]] = [[] for _ in caches]
    for layer, window in enumerate(model.layer_windows):
        covering = [place for place, span in enumerate(spans) if span >= (window or math.inf)]
        if not covering:
            sees = f"{window:,} positions" if window else "all positions"
            raise ModelError(f"layer {layer} sees {sees}, and no cache keeps so many")
        layers[min(covering, key=lambda place: (spans[place], len(layers[place])))].append(layer)

    layouts = [
        CacheLayout(
            place=place if config.caches else None,
            span=cache.span,
            block_size=cache.block_size or config.block_size,
            num_blocks=cache.num_blocks or config.num_blocks,
            pool=place if cache.num_blocks else None,
            layers=tuple(layers[place]),
        )
        for place, cache in enumerate(caches)
        if layers[place]
    ]
    layouts.sort(key=lambda layout: layout.span or math.inf, reverse=True)
    if model.repetition_penalty != 1 and layouts[0].span:
        raise ModelError("repetition_penalty needs a full cache, where it finds earlier tokens")
    return layouts
