"""Modelled time, and a client that sends a workload by it."""

from bisect import bisect_right
from collections.abc import Iterator

from attrs import define, frozen

from stepcheck.run.client import Prelude
from stepcheck.workload.traffic import Workload
from stepcheck_spec.ledger import Ledger
from stepcheck_spec.records import Request

_MOST_OPEN_TOKENS = 20_000_000


@frozen
class Cost:
    """What a forward pass takes. The defaults are round numbers for a large model on one node."""

    batch_ms: float = 20
    token_ms: float = 0.05
    context_ms: float = 0.00002
    """For each position whose KV a row reads."""

    def seconds(self, tokens: int, context: int) -> float:
        return (self.batch_ms + self.token_ms * tokens + self.context_ms * context) / 1000


@define
class Sender:
    """Submits each request before the first step that begins after its arrival.

    Like a front end, it holds requests back while `concurrency` are open. Otherwise an overloaded
    engine's queue would take all the memory, and explaining it at each step all the time.
    """

    workload: Workload
    ranks: int
    concurrency: int
    now: float = 0
    """In modelled seconds. Whoever times the steps moves it on."""
    sent: int = 0

    def preludes(self, ledger: Ledger) -> Iterator[Prelude]:
        arrivals = self.workload.arrivals
        while self.sent < len(arrivals) or ledger.open:
            if not ledger.open:
                self.now = max(self.now, float(arrivals[self.sent]))
            yield Prelude(self._send(ledger) if self.backlog else ())

    def last_requests(self, size: int) -> list[Request]:
        return [self.workload.last_request(rank, size) for rank in range(self.ranks)]

    @property
    def backlog(self) -> int:
        """The requests that have arrived, and have not been sent."""
        return bisect_right(self.workload.arrivals.data, self.now, self.sent) - self.sent

    def _send(self, ledger: Ledger) -> list[Request]:
        due = min(self.backlog, self.concurrency - len(ledger.open))
        if due <= 0:
            return []
        tokens = sum([len(tracked.request.prompt) for tracked in ledger.open.values()])
        requests: list[Request] = []
        while len(requests) < due and tokens < _MOST_OPEN_TOKENS:
            requests.append(self.workload.request(self.sent, self.ranks))
            tokens += len(requests[-1].prompt)
            self.sent += 1
        return requests
