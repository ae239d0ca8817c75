"""The reference behind adapters that show less, so that a leak has somewhere to hide, or more."""

from collections.abc import Sequence

from attrs import define, evolve, frozen

from stepcheck_adapters.reference import Reference
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Counters, Feature, Sampled, Step

_WITH_ADDRESSES = {*CACHE_FEATURES, Feature.OFFLOAD, Feature.DISAGGREGATION}
_PLAIN = evolve(
    Reference.profile,
    features=Reference.profile.features - _WITH_ADDRESSES,
    promises=Reference.profile.promises - {"draft-kv", "window-release"},
)


class Uncounted(Reference):
    """It does not report `free_blocks`."""

    def step(self) -> Step:
        return evolve(super().step(), free_blocks=None, own_free_blocks=())


class Opaque(Uncounted):
    """Nor does it show addresses."""

    profile = _PLAIN

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, _WithoutAddresses(executor))


@frozen
class _WithoutAddresses(Executor):
    executor: Executor

    def run(self, batch: Batch) -> Sequence[Sampled]:
        rows = [evolve(row, blocks=None) for row in batch.rows]
        return self.executor.run(evolve(batch, rows=rows))

    def collective(self, rank: int, name: str) -> None:
        self.executor.collective(rank, name)


class Counting(Reference):
    """It reports how many drafts it has run."""

    profile = evolve(_PLAIN, promises=_PLAIN.promises | {"true-counters"})

    def __init__(self, config: Config, executor: Executor) -> None:
        self._tally = _Tally(executor, config.draft_tokens)
        super().__init__(config, self._tally)

    def step(self) -> Step:
        self._tally.drafted = 0
        step = super().step()
        return evolve(step, counters=Counters(drafted=self._tally.drafted))


@define
class _Tally(Executor):
    executor: Executor
    proposed: int
    drafted: int = 0

    def run(self, batch: Batch) -> Sequence[Sampled]:
        self.drafted += sum(row.num_drafts for row in batch.rows)
        return self.executor.run(batch)

    def collective(self, rank: int, name: str) -> None:
        self.executor.collective(rank, name)
