"""How ranks agree on a step type. A vote is all that one rank ever learns of another."""

from collections.abc import Sequence
from enum import Enum
from typing import Protocol

from stepcheck_spec.records import Kind


class Collective(Protocol):
    """One rank's link to its group."""

    def all_gather(self, name: str, value: int) -> Sequence[int]:
        """Wait until every rank has called with this name, and return their values by rank."""


class Alone:
    """A group of one."""

    def all_gather(self, name: str, value: int) -> Sequence[int]:
        return (value,)


class Quorum(Enum):
    """How many ranks must be in favour."""

    ALL = "all"
    ANY = "any"


def vote(group: Collective, name: str, quorum: Quorum, in_favour: bool) -> bool:
    ballots = group.all_gather(name, int(in_favour))
    return all(ballots) if quorum is Quorum.ALL else any(ballots)


def agree_on_kind(group: Collective, has_prefill: bool, has_decode: bool) -> Kind:
    """The one kind that is true of every rank's batch. An idle group decodes."""
    prefill, decode = 0b01, 0b10
    ballots = group.all_gather("kind", prefill * has_prefill | decode * has_decode)
    if not any(ballot & prefill for ballot in ballots):
        return Kind.DECODE
    return Kind.MIXED if any(ballot & decode for ballot in ballots) else Kind.PREFILL
