"""A run is a stream of these events. They are all that the checker knows of an engine."""

from collections.abc import Sequence
from typing import ClassVar, Self, TypeAlias

from attrs import fields_dict, frozen

from stepcheck_spec.records import Batch, Request, Sampled, Step


@frozen
class Submitted:
    """A request is handed to the engine."""

    request: Request
    last: bool = False
    """It is the largest request that fits, sent to a drained engine to find hidden leaks."""
    alias: str | None = None
    """The id under which the engine gets it, if that is an earlier request's."""


@frozen
class Aborted:
    """The client gives up on a request that has not ended."""

    request_id: str


@frozen
class Action:
    """The client has called a method that concerns the whole engine, and the engine has answered.

    Each feature defines its own. A subclass has a field for each argument of the method, in order,
    and then one for the answer if there is one. That is enough to make the call, to send it over
    the stdio protocol and to record it.
    """

    name: ClassVar[str]
    """What a recording calls the event. A project's own rule hears it in `on_NAME`."""
    method: ClassVar[str]
    """The method of `Engine`, and the call in the stdio protocol."""
    answer: ClassVar[str | None] = None
    """The field for the method's result."""

    @classmethod
    def parameters(cls) -> list[str]:
        return [name for name in fields_dict(cls) if name != cls.answer]

    @classmethod
    def answered(cls, arguments: Sequence[object], result: object) -> Self:
        """The event for a call with these arguments that returned `result`."""
        if cls.answer is None:
            return cls(*arguments)
        is_yes_or_no = fields_dict(cls)[cls.answer].type is bool
        values = [*arguments, bool(result) if is_yes_or_no else result]
        return cls(*values)


@frozen
class Notice:
    """Something other than a batch has passed between the engine and the executor.

    Each feature defines its own.
    """

    name: ClassVar[str]
    """What a recording calls the event. A project's own rule hears it in `on_NAME`."""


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


Event: TypeAlias = Submitted | Aborted | Action | Notice | Ran | Entered | Stepped | Crashed
