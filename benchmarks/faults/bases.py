"""The reference behind adapters that show less, so that a leak has somewhere to hide."""

from collections.abc import Sequence

from attrs import evolve, frozen

from stepcheck_adapters.reference import Reference
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Sampled, Step


class Uncounted(Reference):
    """It does not report `free_blocks`."""

    def step(self) -> Step:
        return evolve(super().step(), free_blocks=None)


class Opaque(Uncounted):
    """Nor does it show addresses."""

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
