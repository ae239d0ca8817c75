"""Modelled time: what a batch costs, and when the host and the device are done with it.

A step has the host's work, which ends with the launch of a batch, and then the device's. Without
overlap the host waits for that batch, and the two add up. With an overlap of 1 it waits only for
the batch before, so its work for the next one is hidden behind the device's:

    host    [1][2]       [3]         [4]
    device     [    1    ][    2     ][    3    ]
    tokens                1           2          3

Either way a token exists when its own batch ends.
"""

from collections import defaultdict, deque
from typing import NamedTuple

from attrs import field, frozen

from stepcheck.scenarios.model import DRAFT_ACCEPTANCE
from stepcheck_spec.facts import CheckedBatch

HOST_SHARE = 0.1


@frozen
class Cost:
    """The defaults are round numbers for a large model on one node."""

    batch_ms: float = 20
    token_ms: float = 0.05
    context_ms: float = 0.00002
    """For each position whose KV a row reads."""
    host_ms: float = field()
    """The part of `batch_ms` that is the host's."""
    draft_acceptance: float = DRAFT_ACCEPTANCE
    """The chance that a draft is right, if those before it are."""

    @host_ms.default
    def _usual_host_ms(self) -> float:
        return self.batch_ms * HOST_SHARE

    def seconds(self, tokens: int, context: int) -> float:
        return (self.batch_ms + self.token_ms * tokens + self.context_ms * context) / 1000

    def describe(self) -> str:
        return (
            f"a batch takes {self.batch_ms:g} ms, plus {self.token_ms:g} ms a token, plus "
            f"{self.context_ms * 1e6:g} ns a position read. Overlap can hide {self.host_ms:g} ms "
            f"of that, which are the host's. A draft is right {100 * self.draft_acceptance:g}% of "
            "the time."
        )


class _Flight(NamedTuple):
    """The batches of one step, on all ranks."""

    end: float
    samples: dict[str, int]
    """For each request that gets new tokens, the position of the first."""
    has_rows: bool


class Timeline:
    """Tell it a step's batches, then `launch` them, ask about its tokens, and `finish` it."""

    def __init__(self, cost: Cost, overlap: int) -> None:
        self._cost, self._overlap, self._host = cost, overlap, cost.host_ms / 1000
        self._busy: defaultdict[int, float] = defaultdict(float)
        """For each rank, the time that its batches take in this step."""
        self._samples: dict[str, int] = {}
        self._has_rows = False
        self._flights: deque[_Flight] = deque()
        """Those that the host need not have waited for yet, the oldest first."""
        self._device_free = self._launched = self._waited = 0.0

    def next_start(self, now: float) -> float:
        """When a step that the host begins now is no longer behind the batches in flight."""
        return max(now, self._device_free - self._host)

    def add(self, ran: CheckedBatch) -> None:
        context = sum([checked.end for checked in ran.rows])
        self._busy[ran.batch.rank] += self._cost.seconds(ran.tokens, context)
        self._has_rows |= bool(ran.rows)
        if self._overlap:
            for checked in ran.rows:
                if checked.own_end == len(checked.tracked.history.tokens):
                    self._samples[checked.tracked.id] = checked.own_end

    def launch(self, now: float) -> float:
        """For a step that the host began `now`. Returns how much longer the device is busy."""
        busy = max(self._busy.values(), default=self._cost.batch_ms / 1000)
        if not self._has_rows and any(flight.has_rows for flight in self._flights):
            busy = self._host  # The step only collects results.
        before = max(now, self._device_free)
        self._device_free = self.next_start(now) + busy
        self._flights.append(_Flight(self._device_free, self._samples, self._has_rows))
        self._launched = self._waited = now + self._host
        self._busy.clear()
        self._samples, self._has_rows = {}, False
        return self._device_free - before

    def heard_at(self, request_id: str, position: int) -> float:
        """When the client hears of the token at a position, which this step reports."""
        if not self._overlap:
            return self._device_free
        for flight in reversed(self._flights):
            if flight.samples.get(request_id, position + 1) <= position:
                self._waited = max(self._waited, flight.end)
                return max(self._launched, flight.end)
        return self._launched  # The engine has kept it since an earlier step.

    def finish(self) -> float:
        """When the host can begin the next step."""
        if len(self._flights) > self._overlap:
            self._waited = max(self._waited, self._flights.popleft().end)
        return self._waited
