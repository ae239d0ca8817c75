"""What a connector's lowest layer may ask while it is being built, since vLLM passes it nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from stepcheck_spec.engine import Executor
from stepcheck_spec.errors import AdapterError


class Site(NamedTuple):
    executor: Executor
    """The suite's, with `transfer` and `poll`."""
    rank: int
    shared: dict[str, Any]
    """For what all halves and ranks share during one scenario, such as a store's index."""


_BUILDING: list[Site] = []


def site() -> Site:
    if not _BUILDING:
        raise AdapterError("call site() while the connector is built, and keep what it returns")
    return _BUILDING[-1]


@contextmanager
def building(at: Site) -> Iterator[None]:
    _BUILDING.append(at)
    try:
        yield
    finally:
        _BUILDING.pop()
