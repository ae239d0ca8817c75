"""What kind of scenario to draw. Whatever a shape leaves open varies from one to the next."""

from collections.abc import Mapping, Sequence
from enum import Enum, auto

from attrs import frozen

from stepcheck_spec.profile import Feature
from stepcheck_spec.records import Scalar


class Load(Enum):
    """A workload, with a config of the size that it needs."""

    TINY = auto()
    """A few short requests in a pool of a few blocks, where most bugs already show."""
    DUEL = auto()
    """Two to four requests that run together, and outgrow their pool while they do."""
    MICE = auto()
    """One request that needs about the whole pool, and small ones that keep getting in its way."""
    ECHO = auto()
    """Requests that come one after another, with prompts that repeat or nearly do."""
    SMALL = auto()
    """Up to a dozen requests, in a pool of a dozen or two blocks."""
    PATIENT = auto()
    """A request that decodes for longer than `patience`, and newcomers with room to join it."""
    STREAM = auto()
    """A few large requests among more than `patience` small ones that keep arriving."""
    WIDE = auto()
    """Dozens of requests and rows at once."""
    HERD = auto()
    """Dozens of requests with one system prompt, then strangers that want all of their blocks."""
    LONG = auto()
    """Hundreds of requests and steps."""
    DEEP = auto()
    """Prompts and outputs of hundreds of tokens, in hundreds of blocks."""


SMALL = (Load.TINY, Load.DUEL, Load.MICE, Load.ECHO, Load.SMALL)
LARGE = (Load.PATIENT, Load.STREAM, Load.WIDE, Load.HERD, Load.LONG, Load.DEEP)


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
    options: Mapping[str, Scalar] | None = None
