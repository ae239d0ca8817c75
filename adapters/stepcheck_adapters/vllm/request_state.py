"""What the model runner keeps of a request, and how it refuses a plan."""

from collections.abc import Sequence

from attrs import Factory, define


class PlanError(Exception):
    """The model runner would crash on this plan, or compute something else than it says."""


@define
class RequestState:
    id: str
    tokens: list[int]
    computed: int
    has_a_slot: bool = True
    """False under the V1 runner, which has no slots and takes each position from the plan."""
    prefill_end: int = Factory(lambda self: len(self.tokens), takes_self=True)
    drafts: Sequence[int] = ()
    rejected_in_flight: int = 0
    """Rejected drafts that the scheduler has not heard of, and still counts as computed."""

    tables: dict[int, tuple[int, ...]] = Factory(dict)
    """By group."""
    column: int | None = None
    """The entry of its table that holds its running state."""
    accepted: int = 1
    """How many entries on from there, counted from 1, the state after its accepted drafts is."""
