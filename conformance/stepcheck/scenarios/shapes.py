"""What kind of scenario to draw. Whatever a shape leaves open varies from one to the next.

A rule is only tested by scenarios in which it is hard to keep: the token budget means nothing while
it is ample. So each rule names the shapes that *strain* it, and the search draws from those.
"""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import Any

from attrs import field, frozen

from stepcheck.scenarios.load import Load
from stepcheck_spec.converters import FrozenDict, mapping, names
from stepcheck_spec.records import Scalar


class Room(StrEnum):
    """How a limit compares with what the requests want."""

    TIGHT = "tight"
    AMPLE = "ample"


def _room(room: str | None) -> Room | None:
    return None if room is None else Room(room)


@frozen(kw_only=True)
class Shape:
    budget: Room | None = field(default=None, converter=_room)
    seats: Room | None = field(default=None, converter=_room)
    pool: Room | None = field(default=None, converter=_room)
    on: frozenset[str] = field(default=frozenset(), converter=names)
    """Features to use, if the engine has them."""
    off: frozenset[str] = field(default=frozenset(), converter=names)
    config: Mapping[str, Any] = field(default=FrozenDict(), converter=mapping)
    """Fields of the config to ask for as they are. The engine's `fit` has the last word."""
    options: Mapping[str, Sequence[Scalar]] = field(default=FrozenDict(), converter=mapping)
    """Options to set, each to one of these values. The others still vary."""
    load: Load | None = None
