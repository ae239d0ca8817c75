"""The client's side of a run: what it does before each step.

The runner does not care where traffic comes from. A scenario is one kind of client, and a workload
in modelled time is another. A client may look at the ledger, since a real one also waits for
answers.
"""

import string
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, count, pairwise, product, zip_longest
from typing import NamedTuple, Protocol

from attrs import asdict, frozen

from stepcheck.features.catalogue import SUPPORT
from stepcheck.scenarios.hooks import Call
from stepcheck.scenarios.prompts import private_prompts
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Request
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_GREEK = "".join(map(chr, range(0x3B1, 0x3CA)))
_STEPS_TO_COME_TO_REST = 2


class Prelude(NamedTuple):
    """What the client does before one step, in this order."""

    arrivals: Sequence[Request] = ()
    aborts: Sequence[str] = ()
    retries: Sequence[tuple[str, Request]] = ()
    """Each with the ended request whose id it takes."""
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
        yield from _preludes(self.scenario, ledger)
        for support in SUPPORT.values():
            for sequel in support.afterwards(self.scenario):
                if isinstance(sequel, Scenario):
                    yield from _preludes(sequel, ledger)
                else:
                    yield from [Prelude()] * (ledger.config.overlap + _STEPS_TO_COME_TO_REST)
                    yield Prelude(actions=[sequel])

    def last_requests(self, size: int) -> list[Request]:
        if size < 2:
            return []
        requests, ranks = self.scenario.requests, range(self.scenario.config.ranks)
        [*_, prompt] = private_prompts([*(request.prompt for request in requests), size - 1])
        names = _unused_ids([request.id for request in requests])
        last = [Request(id, prompt, 1, rank=rank) for rank, id in zip(ranks, names, strict=False)]
        for support in SUPPORT.values():
            last = [support.last_request(each, self.scenario) for each in last]
        return last


def _preludes(scenario: Scenario, ledger: Ledger) -> Iterator[Prelude]:
    arrivals: defaultdict[int, list[Request]] = defaultdict(list)
    aborts: defaultdict[int, list[str]] = defaultdict(list)
    retries: dict[str, ScriptedRequest] = {}
    """Those that are yet to come, each under the id of its predecessor."""
    for before, request in pairwise([None, *scenario.requests]):
        assert request
        if before and request.retry:
            retries[before.id] = request
        else:
            arrivals[request.arrives].append(request.plain())
        if request.aborts is not None:
            aborts[request.aborts].append(request.id)
    last_arrival = max(arrivals, default=0)
    actions = _actions(scenario, ledger)
    for step in count():
        calls = next(actions, None)
        if calls is None and step > last_arrival and not ledger.open and not retries:
            return
        aborted = aborts.get(step, ())
        free = [id for id, retry in retries.items() if retry.arrives <= step]
        free = [id for id in free if _has_ended(id, ledger, aborted)]
        due = [(id, retries.pop(id).plain()) for id in free]
        yield Prelude(arrivals.get(step, ()), aborted, due, calls or ())


def _has_ended(id: str, ledger: Ledger, about_to_abort: Sequence[str]) -> bool:
    if id in ledger.open:
        return id in about_to_abort
    return id in ledger.requests or id in ledger.forgotten


def _actions(scenario: Scenario, ledger: Ledger) -> Iterator[list[Call]]:
    """The calls of all features before each step, for as long as any has one to come."""
    players = [support.play(scenario, ledger) for support in SUPPORT.values()]
    for calls in zip_longest(*players, fillvalue=()):
        yield list(chain.from_iterable(calls))


def last_requests_alone(scenario: Scenario, size: int) -> Scenario:
    """A scenario whose own requests are those that would come last in this one."""
    last = Script(scenario).last_requests(size)
    requests = [ScriptedRequest(**asdict(each, recurse=False)) for each in last]
    return Scenario(scenario.config, requests)


def _unused_ids(taken: list[str]) -> Iterator[str]:
    """Ids as wide as the others, from `z` down, of which none begins with a taken one."""
    prefixes = tuple(taken)
    alphabet = (string.digits + string.ascii_uppercase + string.ascii_lowercase)[::-1]
    letters = alphabet + _GREEK  # With 64 ranks and ids of one letter, the alphabet is too short.
    names = map("".join, product(letters, repeat=max(map(len, taken), default=1)))
    return (name for name in names if not name.startswith(prefixes))
