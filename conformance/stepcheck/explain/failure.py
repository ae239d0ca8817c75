"""The timeline of a failure, made where its events are at hand."""

from collections.abc import Sequence

from stepcheck.explain.steps import read_run
from stepcheck.explain.timeline import Timeline, lay_out
from stepcheck_spec.events import Event
from stepcheck_spec.profile import Profile
from stepcheck_spec.rules.base import Violation
from stepcheck_spec.scenario import Scenario

_MOST_PARTS = 30_000
"""Steps times requests. A longer run is read from nearer to its violation."""


def draw(
    scenario: Scenario, profile: Profile, events: Sequence[Event], violation: Violation
) -> Timeline | str:
    """Or why there is none. The events are a broken engine's, and must not cost its verdict."""
    since = max(violation.step - _MOST_PARTS // max(len(scenario.requests), 1), 0)
    try:
        return lay_out(read_run(scenario.config, profile, events, violation, since))
    except Exception as error:
        return f"its events could not be drawn ({error!r:.200})"
