"""Keeps the time that an engine takes from counting against a user's Hypothesis test.

By default Hypothesis fails an example that runs for 200 ms, and a test whose first ten examples
take a second to draw. A correct engine can be slower than that, above all while it is imported, so
a test with default settings would fail at random. Changing the settings is no way out: the default
ones are shared with every other test.

Hypothesis keeps a table of the time that each example spent drawing. What is added to it during the
test is left out of the deadline, and its sum after the test is what the `too_slow` health check
reads. So our time is entered there, and taken out again once the test has returned. The table is
not a public interface. Without it nothing is discounted, and nothing else changes.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from hypothesis.control import cleanup, current_build_context, currently_in_test_context

_ENTRY = "stepcheck"


@contextmanager
def outside_the_deadline() -> Iterator[None]:
    """For work in the body of a test."""
    table, started = _table(), time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - started
        _enter(table, seconds)
        _take_out_after_the_test(table, seconds)


@contextmanager
def outside_the_health_check() -> Iterator[None]:
    """For work in a strategy, which Hypothesis enters in the table by itself."""
    table, started = _table(), time.perf_counter()
    try:
        yield
    finally:
        _take_out_after_the_test(table, time.perf_counter() - started)


def _table() -> dict[str, float]:
    if not currently_in_test_context():
        return {}
    return getattr(current_build_context().data, "draw_times", {})


def _enter(table: dict[str, float], seconds: float) -> None:
    table[_ENTRY] = table.get(_ENTRY, 0.0) + seconds


def _take_out_after_the_test(table: dict[str, float], seconds: float) -> None:
    if currently_in_test_context():
        cleanup(lambda: _enter(table, -seconds))
