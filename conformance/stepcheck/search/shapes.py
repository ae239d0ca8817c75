"""What kind of scenario to draw. Whatever a shape leaves open varies from one to the next."""

from collections.abc import Sequence
from enum import Enum, auto

from attrs import frozen

from stepcheck_spec.profile import Feature


class Load(Enum):
    """A workload, with a config of the size that it needs."""

    TINY = auto()
    """A few short requests in a pool of a few blocks, where most bugs already show."""
    SMALL = auto()
    """Up to a dozen requests, in a pool of a dozen or two blocks."""
    PATIENT = auto()
    """A request that decodes for longer than `patience`, and newcomers with room to join it."""
    STREAM = auto()
    """A few large requests among more than `patience` small ones that keep arriving."""
    WIDE = auto()
    """Dozens of requests and rows at once."""
    LONG = auto()
    """Hundreds of requests and steps."""
    DEEP = auto()
    """Prompts and outputs of hundreds of tokens, in hundreds of blocks."""


class Room(Enum):
    """How a limit compares with what the requests want."""

    TIGHT = auto()
    AMPLE = auto()


@frozen(kw_only=True)
class Shape:
    load: Load | None = None
    budget: Room | None = None
    seats: Room | None = None
    pool: Room | None = None
    on: Sequence[Feature] = ()
    """Features to use, if the engine has them."""
    off: Sequence[Feature] = ()
