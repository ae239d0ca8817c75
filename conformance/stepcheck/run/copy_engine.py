"""The copy engine and the network, as the suite plays them. A scenario says how each behaves."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from numbers import Integral
from typing import NamedTuple

from stepcheck_spec.errors import AdapterError
from stepcheck_spec.features.transfers.notices import TransferEnded, TransferStarted
from stepcheck_spec.records import Transfer


class _InFlight(NamedTuple):
    due: int
    succeeds: bool
    stream: str | None


class CopyEngine:
    def __init__(self, delays: Sequence[int] = (), failures: Collection[int] = ()) -> None:
        self._delays, self._failures = delays, frozenset(failures)
        self._outcomes: list[bool | None] = []
        self._in_flight: dict[int, _InFlight] = {}
        self._streams: defaultdict[str, deque[int]] = defaultdict(deque)

    def start(self, transfer: Transfer, step: int) -> TransferStarted:
        number = len(self._outcomes)
        delay = self._delays[number] if number < len(self._delays) else 0
        due, fails = step + delay, transfer.may_fail and number in self._failures
        if transfer.stream is not None:
            queue = self._streams[transfer.stream]
            due = max(due, self._in_flight[queue[-1]].due) if queue else due
            queue.append(number)
        self._outcomes.append(None)
        self._in_flight[number] = _InFlight(due, not fails, transfer.stream)
        return TransferStarted(number, transfer, due - step)

    def poll(self, number: int, step: int, wait: bool) -> Iterator[TransferEnded]:
        """End it if it is due, and before it the earlier ones of its stream."""
        if not (isinstance(number, Integral) and 0 <= number < len(self._outcomes)):
            raise AdapterError(f"poll() was given {number!r:.80}, which transfer() never returned")
        flight = self._in_flight.get(number)
        if flight is None or (flight.due > step and not wait):
            return
        while number in self._in_flight:
            first = number if flight.stream is None else self._streams[flight.stream].popleft()
            ok = self._outcomes[first] = self._in_flight.pop(first).succeeds
            yield TransferEnded(first, ok)

    def outcome(self, number: int) -> bool | None:
        return self._outcomes[number]
