"""Whether a run has checked enough for its passes to mean anything.

No rule is broken by an engine that never runs a row, or whose every scenario ends at a known crash.
Each of these shortfalls fails the run, and says what went unchecked.
"""

from collections.abc import Iterator

from stepcheck.search.results import Results
from stepcheck.search.settings import DEFAULT_SCENARIOS, Settings
from stepcheck.search.totals import Totals
from stepcheck_spec.rules.base import count
from stepcheck_spec.rules.batch import BatchShape

_FEWEST_IN_A_TIMED_RUN = 20
_FULL_LENGTH_OF_A_TIMED_RUN = 1000


def is_of_full_length(totals: Totals, settings: Settings) -> bool:
    """Such a run exercises every core rule that the adapter lets it."""
    if settings.seconds:
        return totals.generated >= _FULL_LENGTH_OF_A_TIMED_RUN
    return settings.scenarios >= DEFAULT_SCENARIOS


def shortfalls(results: Results, settings: Settings) -> Iterator[str]:
    totals = results.totals
    if settings.is_a_part:
        return
    if totals.findings:  # The run fails as it is, and a crash explains why little was checked.
        return
    if 2 * totals.swallowed > totals.scenarios:
        reasons = [each.reason for each in results.known if each.finding]
        reasons += [
            f"the waiver of {rule}" for rule in results.profile.waivers if totals.broken[rule]
        ]
        yield (
            f"{totals.swallowed:,} of {count(totals.scenarios, 'scenario')} were ended early by an "
            f"excused failure ({'; '.join(dict.fromkeys(reasons))}), so the rest of each went "
            "unchecked. Mend that defect, or keep the search away from it with `fit` or the "
            "profile."
        )
    if not totals.exercised[BatchShape.id] and totals.scenarios:
        largest = totals.ranges["largest_request"][1]
        why = f"largest_request is at most {largest}" if largest < 2 else "no step ran a batch"
        yield f"No row ever ran, so no batch, cache or token was checked: {why}."
    if settings.seconds and totals.generated < _FEWEST_IN_A_TIMED_RUN:
        yield (
            f"In {settings.seconds:g} s the search played {count(totals.generated, 'scenario')} to "
            f"the end, and it takes {_FEWEST_IN_A_TIMED_RUN} to say anything. Give it more time, "
            "or ask for a count with --stepcheck-scenarios."
        )
    elif 2 * totals.cut > totals.scenarios:
        yield (
            f"{totals.cut:,} of {count(totals.scenarios, 'scenario')} overran and were cut, so "
            "their ends went unchecked. Give the search more time, or let `fit` take smaller "
            "limits."
        )
