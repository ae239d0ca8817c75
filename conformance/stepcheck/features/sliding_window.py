"""The feature `sliding_window`: some layers read only the last `span` positions.

The engine frees blocks from under a running request, and a hit needs only the blocks before its
end.
"""

from typing import ClassVar

from stepcheck.features.caches import CacheSupport, span_for
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config, Feature


class _SlidingWindow(CacheSupport):
    strains: ClassVar = {
        "window-release": (
            Shape(load=loads.PATIENT, on=Feature.SLIDING_WINDOW, off=Feature.DATA_PARALLEL),
            Shape(load=loads.PATIENT, on=Feature.LOCAL_ATTENTION, off=Feature.DATA_PARALLEL),
        )
    }

    def draw_cache(self, choices: Choices, config: Config) -> Cache:
        return Cache(kind=CacheKind.WINDOW, span=span_for(choices, config))


SUPPORT = _SlidingWindow()
