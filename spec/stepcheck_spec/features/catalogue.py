"""All that the features add to the specification, gathered from the modules named after them.

A feature has no module if its fields say it all, or if the core rules were written with it in mind,
as they were with drafts and overlap. The four features for several caches share one, `caches`,
and the two that move KV share `transfers`.
"""

from collections.abc import Iterator
from importlib import import_module
from importlib.util import find_spec

from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.records import Config, Feature, Request
from stepcheck_spec.scenario import Scenario

_MODULES = [f"{__package__}.{feature}" for feature in (*Feature, "caches", "transfers")]
_MEANINGS: list[Meaning] = [import_module(name).MEANING for name in _MODULES if find_spec(name)]

ACTIONS = tuple(action for meaning in _MEANINGS for action in meaning.actions)
NOTICES = tuple(notice for meaning in _MEANINGS for notice in meaning.notices)
AMENDMENTS = tuple(meaning.amendment for meaning in _MEANINGS if meaning.amendment)
CORE_RULES = tuple(rule for meaning in _MEANINGS for rule in meaning.core_rules)
POLICY_RULES = tuple(rule for meaning in _MEANINGS for rule in meaning.policy_rules)
AMENDED_RULES = tuple(rule for meaning in _MEANINGS for rule in meaning.amended_rules)


def problems(scenario: Scenario) -> Iterator[str]:
    return (problem for meaning in _MEANINGS for problem in meaning.problems(scenario))


def suspended(config: Config) -> set[str]:
    return {rule for meaning in _MEANINGS for rule in meaning.suspends(config)}


def within_limits(config: Config, request: Request) -> bool:
    """Whether a request fits, its length aside."""
    return all(meaning.fits(config, request) for meaning in _MEANINGS)
