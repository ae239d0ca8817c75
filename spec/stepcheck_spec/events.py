"""A run is a stream of these events. They are all that the checker knows of an engine."""

from typing import TypeAlias

from attrs import frozen

from stepcheck_spec.records import Batch, Request, Sampled, Step


@frozen
class Submitted:
    """A request is handed to the engine."""

    request: Request
    last: bool = False
    """It is the largest request that fits, sent to a drained engine to find hidden leaks."""


@frozen
class Aborted:
    """The client gives up on a request that has not ended."""

    request_id: str


@frozen
class CacheReset:
    """The engine answered a cache reset."""

    voided: bool


@frozen
class Ran:
    """A rank launched a forward pass."""

    batch: Batch
    results: tuple[Sampled, ...]


@frozen
class Entered:
    """A rank entered a named collective."""

    rank: int
    name: str


@frozen
class Stepped:
    """The engine's loop made one turn, on every rank."""

    step: Step


@frozen
class Crashed:
    """A call into the engine did not return."""

    call: str
    how: str
    """`raises`, `hangs` or `exits`."""
    detail: str
    place: str = ""
    """The exception's type and the function that raised it, which tell two crashes apart."""
    traceback: str = ""


Event: TypeAlias = Submitted | Aborted | CacheReset | Ran | Entered | Stepped | Crashed
