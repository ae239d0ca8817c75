"""Several ranks in one process, with blocking collectives that cannot hang."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from attrs import frozen

from stepcheck_spec.engine import Executor
from stepcheck_spec.errors import AdapterError

T = TypeVar("T")


class _Ballot(NamedTuple):
    name: str | None
    """None for a rank that is in no collective, and only waits to see what the others do."""
    value: Any = None


class Lockstep:
    """Runs each rank as a greenlet, in rank order, from one collective to the next.

    Give each rank its `group(rank)`, and call `run` once per step. Every collective is noted with
    the executor, which is how a mismatch comes to be reported as `dp-lockstep`.
    """

    def __init__(self, ranks: int, executor: Executor) -> None:
        self._ranks = ranks
        self._executor = executor
        self._park: Callable[[_Ballot], Any] | None = None

    def group(self, rank: int) -> "Member":
        """One rank's link to the others."""
        return Member(self, rank)

    def run(self, calls: Sequence[Callable[[], T]]) -> list[T | None]:
        """Make one call per rank, and return their results.

        Where real ranks would hang, because they wait in different collectives or for a rank that
        has returned, the waiting ones are unwound and give None. An exception in one rank unwinds
        the others and is raised here.
        """
        if len(calls) != self._ranks:
            raise AdapterError(f"Lockstep.run takes {self._ranks} calls, but got {len(calls)}")
        return [calls[0]()] if self._ranks == 1 else self._interleave(calls)

    def _interleave(self, calls: Sequence[Callable[[], T]]) -> list[T | None]:
        from greenlet import getcurrent, greenlet  # A single rank does without it.

        ranks = [greenlet(call) for call in calls]
        self._park = getcurrent().switch
        try:
            # A switch comes back with the rank's next ballot or, once it is dead, its result.
            replies = [rank.switch() for rank in ranks]
            while True:
                waits = {at: replies[at].name for at, rank in enumerate(ranks) if not rank.dead}
                if idle := [at for at, name in waits.items() if name is None]:
                    replies[idle[0]] = ranks[idle[0]].switch(len(idle) < len(waits))
                elif len(waits) == len(ranks) and len(set(waits.values())) == 1:
                    values = [value for _, value in replies]
                    replies = [rank.switch(values.copy()) for rank in ranks]
                else:
                    break
            return [got if rank.dead else None for rank, got in zip(ranks, replies, strict=True)]
        finally:
            self._park = None
            for rank in ranks:
                rank.throw()

    def _all_gather(self, rank: int, name: str, value: T) -> list[T]:
        self._executor.collective(rank, name)
        if self._ranks == 1:
            return [value]
        if self._park is None:
            raise AdapterError(f"rank {rank} entered the collective {name!r} outside Lockstep.run")
        values: list[T] = self._park(_Ballot(name, value))
        return values


@frozen
class Member:
    """A `Collective` whose values may be of any type."""

    lockstep: Lockstep
    rank: int

    def all_gather(self, name: str, value: T) -> list[T]:
        """Wait until every rank has called with this name, and return their values by rank."""
        return self.lockstep._all_gather(self.rank, name, value)

    def is_awaited(self) -> bool:
        """For an idle rank: let the others go first, and say whether one is now in a collective."""
        park = self.lockstep._park
        return bool(park and park(_Ballot(None)))
