"""What the four features for several caches share: how a cache is drawn, changed and described.

A model mostly has one cache of full attention and adds others. Their block sizes and pools vary,
since a hit must then line up in all of them. Pools start from the least that the engine accepts,
where its start-up check is on trial, and budgets are often whole blocks, where checkpoints are.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import ClassVar

from attrs import evolve

from stepcheck.files.brief import brief
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import lower, with_config
from stepcheck.scenarios.hooks import Support
from stepcheck.scenarios.mutant import Mutant, Mutation
from stepcheck_spec.cache_records import CACHE_FEATURES, Cache, State, Table
from stepcheck_spec.pools import SHARED, Pools
from stepcheck_spec.records import Config, Row
from stepcheck_spec.scenario import Scenario

_ODDS_OF_USE = 0.11
"""Of each of the four, so that most scenarios still have the one cache of most deployments."""
_ODDS_OF_FULL_ATTENTION = 0.8
_ODDS_OF_ANOTHER_BLOCK_SIZE, _ODDS_OF_AN_OWN_POOL = 0.2, 0.15
_ODDS_OF_THE_LEAST_POOL, _ODDS_OF_WHOLE_BLOCKS = 0.25, 0.3
_ODDS_OF_A_SECOND = 0.15
_MOST_CACHES = 4
_LEAST_SPAN = 2
"""A token that attends only to itself needs no cache."""


class CacheSupport(Support):
    """A subclass says which cache its feature adds."""

    specialised: ClassVar = True

    def draw_cache(self, choices: Choices, config: Config) -> Cache:
        raise NotImplementedError

    def odds(self, density: float) -> float:
        return _ODDS_OF_USE

    def draw_beside_limits(self, choices: Choices, config: Config) -> Config:
        caches = list(config.caches or [Cache()] * choices.chance(_ODDS_OF_FULL_ATTENTION))
        for _ in range(1 + choices.chance(_ODDS_OF_A_SECOND)):
            caches.append(_varied(self.draw_cache(choices, config), choices, config))
        return with_caches(config, caches, choices)

    def mutations(self) -> Sequence[tuple[Mutation, int]]:
        return [(self._redraw, 1), (_take_the_least_pool, 1)]

    def mend_config(self, config: Config, declared: Collection[str]) -> Config:
        if config.caches and not any(feature in declared for feature in CACHE_FEATURES):
            return evolve(config, caches=())
        return config

    def simplify(self, scenario: Scenario) -> Iterator[Scenario]:
        caches = scenario.config.caches
        for at, cache in enumerate(caches):
            plainer = [evolve(cache, block_size=None), evolve(cache, num_blocks=None)]
            plainer += [evolve(cache, span=span) for span in lower(cache.span or 0, _LEAST_SPAN)]
            plainer += [evolve(cache, num_blocks=size) for size in lower(cache.num_blocks or 0, 1)]
            for each in plainer:
                yield with_config(scenario, caches=(*caches[:at], each, *caches[at + 1 :]))

    def describe_row(self, row: Row) -> str | None:
        return "; ".join(f"in cache {at} {_told(each)}" for at, each in enumerate(row.caches))

    def _redraw(self, mutant: Mutant) -> None:
        """An earlier mutation may have taken the caches away."""
        config, choices = mutant.config, mutant.choices
        if config.caches:
            kept = [cache for cache in config.caches if not cache.features or choices.pick((0, 1))]
            cache = _varied(self.draw_cache(choices, config), choices, config)
            mutant.configure(caches=[*kept[: _MOST_CACHES - 1], cache])


def with_caches(config: Config, caches: Sequence[Cache], choices: Choices) -> Config:
    """The pool grows with them, so that it stays about as tight as it was drawn."""
    new = evolve(config, caches=caches)
    size, length = config.block_size, config.max_model_len
    if config.chunked_prefill and choices.chance(_ODDS_OF_WHOLE_BLOCKS):
        new = evolve(new, max_batch_tokens=size * choices.between(1, 3))
    if choices.chance(_ODDS_OF_THE_LEAST_POOL):
        return new
    before = Pools(config).full_length(length)[SHARED] or -(-length // size)
    after = Pools(new).full_length(length)[SHARED]
    return evolve(new, num_blocks=max(1, -(-config.num_blocks * after // before)))


def span_for(choices: Choices, config: Config) -> int:
    """Near the edge of a block, and mostly short enough for a request to outgrow."""
    blocks = choices.smallish(1, config.max_model_len // config.block_size)
    return max(
        _LEAST_SPAN, choices.pick((choices.near(blocks * config.block_size), choices.between(1, 4)))
    )


def _varied(cache: Cache, choices: Choices, config: Config) -> Cache:
    size = config.block_size
    if choices.chance(_ODDS_OF_ANOTHER_BLOCK_SIZE):
        size = choices.pick((2 * size, max(1, size // 2), size + 1))
        cache = evolve(cache, block_size=size)
    if choices.chance(_ODDS_OF_AN_OWN_POOL):
        alone = Pools(evolve(config, caches=[cache])).full_length(config.max_model_len)[SHARED]
        crowd = -(-config.num_blocks * config.block_size // config.max_model_len)
        cache = evolve(cache, num_blocks=alone * choices.between(1, crowd))
    return cache


def _take_the_least_pool(mutant: Mutant) -> None:
    if mutant.config.caches:
        mutant.configure(num_blocks=1)
        mutant.configure(num_blocks=mutant.config.num_blocks + mutant.choices.pick((0, 0, 1, 2)))


def _told(entry: Table | State) -> str:
    if isinstance(entry, State):
        saved = " and ".join(f"{length} in block {block}" for length, block in entry.writes)
        read = "the empty state" if entry.read is None else f"the state in block {entry.read}"
        return f"from {read}" + (f", saving it after {saved}" if saved else "")
    named = ("blocks", entry.blocks), ("slots", entry.slots), ("write slots", entry.write_slots)
    return " and ".join(f"{name} {brief(table)}" for name, table in named if table is not None)
