"""Several caches behind the interface of one. Start reading at `manager.Manager`."""

from stepcheck_reference.hybrid.cache import HybridCache

__all__ = ["HybridCache"]
