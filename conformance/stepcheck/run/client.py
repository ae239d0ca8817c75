"""The client's side of a run: what it does before each step.

The runner does not care where traffic comes from. A scenario is one kind of client, and a workload
in modelled time is another. A client may look at the ledger, since a real one also waits for
answers.
"""

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, product, zip_longest
from typing import NamedTuple, Protocol

from attrs import frozen

from stepcheck.features.catalogue import SUPPORT
from stepcheck.scenarios.hooks import Call
from stepcheck.scenarios.prompts import private_prompts
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Request
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_GREEK = "".join(map(chr, range(0x3B1, 0x3CA)))


class Prelude(NamedTuple):
    """What the client does before one step, in this order."""

    arrivals: Sequence[Request] = ()
    aborts: Sequence[str] = ()
    actions: Sequence[Call] = ()


class Client(Protocol):
    def preludes(self, ledger: Ledger) -> Iterator[Prelude]:
        """One for each step, until all has come and no request is open."""

    def last_requests(self, size: int) -> list[Request]:
        """For each rank, a request of the largest size that fits, which shares nothing."""


@frozen
class Script:
    """The client that a scenario describes."""

    scenario: Scenario

    def preludes(self, ledger: Ledger) -> Iterator[Prelude]:
        arrivals: defaultdict[int, list[ScriptedRequest]] = defaultdict(list)
        aborts: defaultdict[int, list[str]] = defaultdict(list)
        for request in self.scenario.requests:
            arrivals[request.arrives].append(request)
            if request.aborts is not None:
                aborts[request.aborts].append(request.id)
        last_arrival = max(arrivals, default=0)
        actions = _actions(self.scenario, ledger)
        for step in count():
            calls = next(actions, None)
            if calls is None and step > last_arrival and not ledger.open:
                return
            plain = [request.plain() for request in arrivals.get(step, ())]
            yield Prelude(plain, aborts.get(step, ()), calls or ())

    def last_requests(self, size: int) -> list[Request]:
        if size < 2:
            return []
        requests, ranks = self.scenario.requests, range(self.scenario.config.ranks)
        [*_, prompt] = private_prompts([*(request.prompt for request in requests), size - 1])
        names = _unused_ids([request.id for request in requests])
        return [Request(id, prompt, 1, rank=rank) for rank, id in zip(ranks, names, strict=False)]


def _actions(scenario: Scenario, ledger: Ledger) -> Iterator[list[Call]]:
    """The calls of all features before each step, for as long as any has one to come."""
    players = [support.play(scenario, ledger) for support in SUPPORT.values()]
    for calls in zip_longest(*players, fillvalue=()):
        yield list(chain.from_iterable(calls))


def last_requests_alone(scenario: Scenario, size: int) -> Scenario:
    """A scenario whose own requests are those that would come last in this one."""
    last = Script(scenario).last_requests(size)
    requests = [ScriptedRequest(each.id, each.prompt, 1, rank=each.rank) for each in last]
    return Scenario(scenario.config, requests)


def _unused_ids(taken: list[str]) -> Iterator[str]:
    """Ids as wide as the others, from `z` down, of which none begins with a taken one."""
    prefixes = tuple(taken)
    alphabet = (string.digits + string.ascii_uppercase + string.ascii_lowercase)[::-1]
    letters = alphabet + _GREEK  # With 64 ranks and ids of one letter, the alphabet is too short.
    names = map("".join, product(letters, repeat=max(map(len, taken), default=1)))
    return (name for name in names if not name.startswith(prefixes))
