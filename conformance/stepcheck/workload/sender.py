"""A client that sends a workload by modelled time."""

from bisect import bisect_right, insort
from collections.abc import Iterator
from math import inf

import numpy as np

from stepcheck.run.client import Prelude
from stepcheck.workload.conversations import FIRST_TURN
from stepcheck.workload.traffic import Workload
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Request

_MOST_OPEN_TOKENS = 20_000_000


class Sender:
    """Submits each request before the first step that begins after its arrival.

    A later turn of a conversation arrives only once the turn before it has ended, as it quotes the
    answer. Like a front end, the sender holds requests back while `concurrency` are open. Otherwise
    an overloaded engine's queue would take all the memory, and explaining it all the time.
    """

    def __init__(self, workload: Workload, ranks: int, concurrency: int) -> None:
        self.workload, self._ranks, self._concurrency = workload, ranks, concurrency
        self.now = 0.0
        """In modelled seconds. Whoever times the steps moves it on."""
        self.arrivals: dict[str, float] = {}
        """Of the open requests."""
        is_first = workload.previous == FIRST_TURN
        self._firsts = np.flatnonzero(is_first)
        self._first_arrivals = workload.arrivals[is_first].data
        self._firsts_sent = 0
        later = np.flatnonzero(~is_first)
        self._turn_after = dict(zip(workload.previous[later].tolist(), later.tolist(), strict=True))
        self._turns: list[tuple[float, int]] = []
        """The arrival and the index of each later turn that is free to come, the earliest first."""

    def preludes(self, ledger: Ledger) -> Iterator[Prelude]:
        while ledger.open or self._next()[0] < inf:
            if not ledger.open:
                self.now = max(self.now, self._next()[0])
            yield Prelude(self._send(ledger) if self.backlog else ())

    def last_requests(self, size: int) -> list[Request]:
        return [self.workload.last_request(rank, size) for rank in range(self._ranks)]

    def ended(self, request_id: str, time: float) -> None:
        if self.arrivals.pop(request_id, None) is None:
            return
        if (turn := self._turn_after.get(int(request_id))) is not None:
            arrival = max(self.workload.arrivals[turn], time + self.workload.delays[turn])
            insort(self._turns, (float(arrival), turn))

    @property
    def backlog(self) -> int:
        """The requests that have arrived, and have not been sent."""
        firsts = bisect_right(self._first_arrivals, self.now, self._firsts_sent) - self._firsts_sent
        return firsts + bisect_right(self._turns, (self.now, inf))

    def _next(self) -> tuple[float, int]:
        """The arrival and the index of the next request. If none is known, it never comes."""
        at, candidates = self._firsts_sent, self._turns[:1]
        if at < len(self._firsts):
            candidates.append((self._first_arrivals[at], int(self._firsts[at])))
        return min(candidates, default=(inf, 0))

    def _send(self, ledger: Ledger) -> list[Request]:
        due = min(self.backlog, self._concurrency - len(ledger.open))
        if due <= 0:
            return []
        tokens = sum([len(tracked.request.prompt) for tracked in ledger.open.values()])
        requests: list[Request] = []
        while len(requests) < due and tokens < _MOST_OPEN_TOKENS:
            arrival, index = self._next()
            if self.workload.previous[index] == FIRST_TURN:
                self._firsts_sent += 1
            else:
                del self._turns[0]
            requests.append(self.workload.request(index, self._ranks))
            self.arrivals[requests[-1].id] = arrival
            tokens += len(requests[-1].prompt)
        return requests
