"""The feature `sliding_window`: some layers read only the last `span` positions.

The engine frees blocks from under a running request, and a hit needs only the blocks before its
end.
"""

from collections.abc import Iterator
from typing import ClassVar

from stepcheck.features.caches import CacheSupport, span_for
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Room, Shape
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.events import Event, Ran
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Config, Feature

_CACHED = {Feature.SLIDING_WINDOW, Feature.PREFIX_CACHE}


class _SlidingWindow(CacheSupport):
    strains: ClassVar = {
        "window-release": (
            Shape(load=loads.PATIENT, on=Feature.SLIDING_WINDOW, off=Feature.DATA_PARALLEL),
            Shape(load=loads.PATIENT, on=Feature.LOCAL_ATTENTION, off=Feature.DATA_PARALLEL),
        ),
        "kv-integrity": (Shape(load=loads.RETURNING, pool=Room.TIGHT, on=_CACHED),),
    }

    def draw_cache(self, choices: Choices, config: Config) -> Cache:
        return Cache(kind=CacheKind.WINDOW, span=span_for(choices, config))

    def turns(self, event: Event, ledger: Ledger) -> Iterator[tuple[str, str]]:
        """A hit that needs only its last blocks, by whether it needs several."""
        config = ledger.config
        for row in event.batch.rows if config.caches and isinstance(event, Ran) else ():
            tracked = ledger.requests.get(row.request_id)
            for cache in config.caches if tracked and row.start > tracked.latest_end else ():
                if cache.kind is CacheKind.WINDOW and (first := cache.first_read(row.start)):
                    several = row.start - first > (cache.block_size or config.block_size)
                    yield row.request_id, f"hit within a window {several}"


SUPPORT = _SlidingWindow()
