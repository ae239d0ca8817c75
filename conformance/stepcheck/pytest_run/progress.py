"""One line that shows how far a run has come, over all the workers of a machine."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from attrs import define, field

from stepcheck.failures.findings import Finding
from stepcheck.search.job import Listener
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs

_BAR = 24
_EVERY_SECONDS = 0.25
_EVERY_SECONDS_IN_A_LOG = 60


@define
class Progress(Listener):
    """On a terminal the line is redrawn. In a log there is a new one every minute."""

    settings: Settings
    shared: SharedJobs
    name: str
    uncaptured: Callable[[], AbstractContextManager[object]]
    _started: float = field(factory=time.monotonic)
    _due: float = 0
    _logged: float = field(factory=time.monotonic)
    _scenarios: int = 0
    _broken: set[str] = field(factory=set)

    def found(self, finding: Finding) -> None:
        self._broken.add(finding.violation.rule)

    def played(self) -> None:
        self._scenarios += 1
        if (now := time.monotonic()) < self._due:
            return
        self._due = now + _EVERY_SECONDS
        statuses = self.shared.post(self.name, (self._scenarios, self._broken))
        if self.name != min(statuses):
            return
        scenarios = sum(count for count, _ in statuses.values())
        broken = {rule for _, rules in statuses.values() for rule in rules}
        self._show(self._line(scenarios, broken, now - self._started), now)

    def clear(self) -> None:
        with self.uncaptured():
            if sys.stderr.isatty():
                print("\r\x1b[K", end="", file=sys.stderr, flush=True)

    def _line(self, scenarios: int, broken: set[str], elapsed: float) -> str:
        seconds = self.settings.seconds
        done = min(1.0, elapsed / seconds if seconds else scenarios / self.settings.scenarios)
        bar = ("#" * round(done * _BAR)).ljust(_BAR, ".")
        found = (
            min(broken) + (f" and {len(broken) - 1} more" if len(broken) > 1 else "")
            if broken
            else "nothing"
        )
        return f"[{bar}] {scenarios:,} scenarios, {found} broken"

    def _show(self, line: str, now: float) -> None:
        with self.uncaptured():
            if sys.stderr.isatty():
                print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            elif now - self._logged >= _EVERY_SECONDS_IN_A_LOG:
                self._logged = now
                print(line, file=sys.stderr, flush=True)
