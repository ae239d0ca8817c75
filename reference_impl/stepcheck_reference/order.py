"""Fairness: who is admitted first, and preempted last.

An order gives each request an urgency. Lower goes first, and arrival breaks ties.
"""

from collections.abc import Callable
from typing import TypeAlias

from stepcheck_spec.records import Request

Order: TypeAlias = Callable[[Request], int]


def first_come(request: Request) -> int:
    """Nobody is overtaken, so nobody starves."""
    return 0


def by_priority(request: Request) -> int:
    """The client decides. Steady urgent arrivals starve the rest."""
    return request.priority


def shortest_prompt(request: Request) -> int:
    """A lower mean time to the first token. Steady short prompts starve the long ones."""
    return len(request.prompt)
