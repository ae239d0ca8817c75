"""The client's side of a run: what it does before each step."""

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count, product
from typing import NamedTuple, Protocol

from attrs import frozen

from stepcheck.scenarios.prompts import private_prompts
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Request
from stepcheck_spec.scenario import Scenario, ScriptedRequest


class Cue(NamedTuple):
    """What comes before one step, in this order."""

    arrivals: Sequence[Request] = ()
    aborts: Sequence[str] = ()
    reset: bool = False


class Client(Protocol):
    def cues(self, ledger: Ledger) -> Iterator[Cue]:
        """One for each step, until all have come and no request is open."""

    def last_requests(self, size: int) -> list[Request]:
        """For each rank, a request of the largest size that fits, which shares nothing."""


@frozen
class Script:
    """The client that a scenario describes."""

    scenario: Scenario

    def cues(self, ledger: Ledger) -> Iterator[Cue]:
        arrivals: defaultdict[int, list[ScriptedRequest]] = defaultdict(list)
        aborts: defaultdict[int, list[str]] = defaultdict(list)
        for request in self.scenario.requests:
            arrivals[request.arrives].append(request)
            if request.aborts is not None:
                aborts[request.aborts].append(request.id)
        resets = set(self.scenario.cache_resets)
        last_cue = max([0, *arrivals, *resets])
        for step in count():
            if step > last_cue and not ledger.open:
                return
            plain = [request.plain() for request in arrivals.get(step, ())]
            yield Cue(plain, aborts.get(step, ()), step in resets)

    def last_requests(self, size: int) -> list[Request]:
        if size < 2:
            return []
        requests, ranks = self.scenario.requests, range(self.scenario.config.ranks)
        [*_, prompt] = private_prompts([*(request.prompt for request in requests), size - 1])
        names = _unused_ids([request.id for request in requests])
        return [Request(id, prompt, 1, rank=rank) for rank, id in zip(ranks, names, strict=False)]


def _unused_ids(taken: list[str]) -> Iterator[str]:
    """Ids as wide as the others, from `z` down, of which none begins with a taken one."""
    prefixes = tuple(taken)
    alphabet = (string.digits + string.ascii_uppercase + string.ascii_lowercase)[::-1]
    letters = alphabet + "".join(map(chr, range(0x3B1, 0x3CA)))
    names = map("".join, product(letters, repeat=max(map(len, taken), default=1)))
    return (name for name in names if not name.startswith(prefixes))
