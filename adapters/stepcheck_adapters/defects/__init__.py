"""The smallest scenario for each defect found in a real engine. Every engine plays them all."""

from collections import Counter
from pathlib import Path

from stepcheck_spec.pools import Pools
from stepcheck_spec.profile import Known
from stepcheck_spec.scenario import Scenario

FOLDER = Path(__file__).parent


def defect(name: str) -> Path:
    """The scenario for an entry of a built-in adapter's profile."""
    return FOLDER / f"{name}.json"


def is_built_in(known: Known) -> bool:
    """Such an entry is not the user's to remove, so it just lapses where its defect is gone."""
    return Path(known.scenario).parent == FOLDER


def outgrows_the_pool(scenario: Scenario) -> bool:
    """Whether one rank's requests, at full length, could run out of blocks together."""
    config = scenario.config
    if config.caches:
        return _outgrows_any_pool(scenario)
    lookahead = (config.overlap + 1) * (config.draft_tokens + 1)
    demand: Counter[int] = Counter()
    for request in scenario.requests:
        length = len(request.prompt) + request.max_tokens + lookahead
        demand[request.rank] += -(-length // config.block_size)
    return max(demand.values(), default=0) > config.num_blocks


def _outgrows_any_pool(scenario: Scenario) -> bool:
    pools = Pools(scenario.config)
    demand: Counter[tuple[int, int]] = Counter()
    for request in scenario.requests:
        for home, need in pools.full_length(len(request.prompt) + request.max_tokens).items():
            demand[request.rank, home] += need
    return any(need > pools.sizes[home] for (_, home), need in demand.items())
