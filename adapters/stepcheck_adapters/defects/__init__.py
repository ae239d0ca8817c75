"""The smallest scenario for each defect found in a real engine. Every engine plays them all."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path

from stepcheck_spec.profile import Known
from stepcheck_spec.scenario import Scenario

FOLDER = Path(__file__).parent


def defect(
    name: str, rule: str, reason: str, when: Callable[[Scenario], bool], matching: str = ""
) -> Known:
    """An entry for a built-in adapter's profile.

    It counts only for an engine on which its scenario still fails. So a release or a subclass that
    has mended the defect inherits no excuse for it, and is not asked to remove the entry.
    """
    return Known(rule, reason, FOLDER / f"{name}.json", when, matching=matching)


def outgrows_the_pool(scenario: Scenario) -> bool:
    """Whether one rank's requests, at full length, could run out of blocks together."""
    config = scenario.config
    lookahead = (config.overlap + 1) * (config.draft_tokens + 1)
    demand: Counter[int] = Counter()
    for request in scenario.requests:
        length = len(request.prompt) + request.max_tokens + lookahead
        demand[request.rank] += -(-length // config.block_size)
    return max(demand.values(), default=0) > config.num_blocks
