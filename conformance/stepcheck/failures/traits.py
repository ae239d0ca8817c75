"""A run in a few words, by which two failures of one rule are told apart.

Baselines store these words, so none may be renamed, or given to fewer runs.
"""

from stepcheck.engines.target import Target
from stepcheck.features.catalogue import SUPPORT
from stepcheck.run.runner import Outcome
from stepcheck.run.transitions import Transition
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

_HITS = {Transition.STARTED_ON_A_HIT, Transition.STARTED_ON_A_FULL_HIT}
_LATER_HITS = {Transition.RESUMED_ON_A_HIT, Transition.RESUMED_FURTHER_ON}
_DROPS = {Transition.DROPPED_MID_PREFILL, Transition.DROPPED_DECODING, Transition.DROPPED_IN_FLIGHT}

HAPPENINGS = {
    "waited": {Transition.WAITED, Transition.CROWDED_OUT, *_DROPS},
    "started": {Transition.STARTED, *_HITS},
    "prefix-hit": _HITS | _LATER_HITS,
    "partial-chunk": {Transition.PARTIAL_CHUNK, Transition.PARTIAL_CHUNK_AHEAD_OF_OTHERS},
    # A request missed a step after it had started. This has nothing to do with pausing an engine.
    "paused": {Transition.CROWDED_OUT, *_DROPS},
    "resumed": {Transition.RESUMED, *_LATER_HITS},
    "ran-ahead": {Transition.RAN_AHEAD, Transition.RAN_AFTER_ITS_END},
    "aborted": {Transition.ABORTED, Transition.ABORTED_MID_PREFILL, Transition.ABORTED_IN_FLIGHT},
    "aborted-mid-prompt": {Transition.ABORTED_MID_PREFILL},
    "aborted-in-flight": {Transition.ABORTED_IN_FLIGHT},
    "stopped": {Transition.STOPPED, Transition.STOPPED_WITHIN_DRAFTS},
    "reached-max-tokens": {Transition.REACHED_MAX_TOKENS},
    "refused": {Transition.REFUSED},
}
OPTION = "option:"
WORDS = frozenset({*Feature, *HAPPENINGS})
"""With these, `OPTION` and the name of each option that the config sets."""


def traits_of(target: Target, scenario: Scenario, outcome: Outcome) -> frozenset[str]:
    return frozenset(
        {
            *map(str, target.features_of(scenario)),
            *(str(each) for support in SUPPORT.values() for each in support.acts_like(scenario)),
            *(OPTION + name for name in scenario.config.options),
            *(
                word
                for word, transitions in HAPPENINGS.items()
                if transitions & outcome.transitions
            ),
        }
    )
