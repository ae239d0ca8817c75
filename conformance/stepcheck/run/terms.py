"""The terms on which a scenario is played: what is looked past, and when the run is cut."""

import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from attrs import evolve, frozen

from stepcheck_spec.aftermath import is_final

if TYPE_CHECKING:
    from stepcheck.run.runner import Outcome

_LEAST_PATIENCES = 4
"""A run that is cut before it has had so many times `patience` could show no stall and no leak."""
_MOST_CHUNKS_OF_A_LAST_REQUEST = 512
_MOST_FAILURES_IN_A_RUN = 8


@frozen
class Terms:
    """By default a run goes on to its first violation, however long that takes."""

    past: frozenset[str] = frozenset()
    """The codes of the violations that do not end it."""
    steps: float = math.inf
    seconds: float = math.inf
    """Counted from its first step."""
    deadline: float = math.inf

    def cuts(self, step: int, patience: int, started: float) -> bool:
        now = time.time()
        overruns = now - started > self.seconds and step >= _LEAST_PATIENCES * patience
        return overruns or step >= self.steps or now > self.deadline

    def affords(self, chunks: int) -> bool:
        """Whether to send a last request whose prompt takes so many steps."""
        return self.steps == math.inf or chunks <= _MOST_CHUNKS_OF_A_LAST_REQUEST

    def untimed(self) -> "Terms":
        """For playing a scenario again, which must get as far on a slower engine."""
        return evolve(self, seconds=math.inf, deadline=math.inf)


IN_FULL = Terms()


def playing_on(
    play: Callable[[Terms], "Outcome"], terms: Terms = IN_FULL
) -> Iterator[tuple[Terms, "Outcome"]]:
    """Play a scenario, and then again past each violation in turn, for as long as it can go on."""
    for _ in range(_MOST_FAILURES_IN_A_RUN):
        outcome = play(terms)
        yield terms, outcome
        if outcome.violation is None or is_final(outcome.violation):
            return
        terms = evolve(terms, past=terms.past | {outcome.violation.code})
