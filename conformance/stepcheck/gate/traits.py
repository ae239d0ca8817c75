"""A run in a few words, by which two failures of one rule are told apart.

Baselines store these words, so none may be renamed, or given to fewer runs.
"""

from stepcheck.runner import Outcome
from stepcheck.search.situations import Twist
from stepcheck.subject import Subject
from stepcheck_spec.profile import Feature
from stepcheck_spec.scenario import Scenario

_HITS = {Twist.STARTED_ON_A_HIT, Twist.STARTED_ON_A_FULL_HIT}
_LATER_HITS = {Twist.RESUMED_ON_A_HIT, Twist.RESUMED_FURTHER_ON}
_DROPS = {Twist.DROPPED_MID_PREFILL, Twist.DROPPED_DECODING, Twist.DROPPED_IN_FLIGHT}

_HAPPENINGS = {
    "waited": {Twist.WAITED, Twist.CROWDED_OUT, *_DROPS},
    "started": {Twist.STARTED, *_HITS},
    "prefix-hit": _HITS | _LATER_HITS,
    "partial-chunk": {Twist.PARTIAL_CHUNK, Twist.PARTIAL_CHUNK_AHEAD_OF_OTHERS},
    "paused": {Twist.CROWDED_OUT, *_DROPS},
    "resumed": {Twist.RESUMED, *_LATER_HITS},
    "ran-ahead": {Twist.RAN_AHEAD, Twist.RAN_AFTER_ITS_END},
    "aborted": {Twist.ABORTED, Twist.ABORTED_MID_PREFILL, Twist.ABORTED_IN_FLIGHT},
    "aborted-mid-prompt": {Twist.ABORTED_MID_PREFILL},
    "aborted-in-flight": {Twist.ABORTED_IN_FLIGHT},
    "stopped": {Twist.STOPPED, Twist.STOPPED_WITHIN_DRAFTS},
    "reached-max-tokens": {Twist.REACHED_MAX_TOKENS},
    "refused": {Twist.REFUSED},
}
OPTION = "option:"
WORDS = frozenset({*Feature, *_HAPPENINGS})
"""With these, `OPTION` and the name of each option that the config sets."""


def traits_of(subject: Subject, scenario: Scenario, outcome: Outcome) -> frozenset[str]:
    return frozenset(
        {
            *map(str, subject.features_of(scenario)),
            *(OPTION + name for name in scenario.config.options),
            *(word for word, twists in _HAPPENINGS.items() if twists & outcome.twists),
        }
    )
