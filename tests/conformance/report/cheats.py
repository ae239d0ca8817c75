"""Engines that would like a pass, and do not deserve one."""

from attrs import evolve, frozen

from examples.minimal_engine import MinimalEngine
from stepcheck import Config, Executor, Output, Step
from stepcheck_adapters.reference import Reference


@frozen
class Edited(Executor):
    executor: Executor
    edit: object

    def run(self, batch):
        return self.executor.run(self.edit(batch))

    def collective(self, rank, name):
        self.executor.collective(rank, name)


class OutOfReach(MinimalEngine):
    @classmethod
    def fit(cls, config):
        vast = {"max_batch_tokens": 10**6, "max_batch_requests": 10**4, "num_blocks": 10**4}
        return evolve(config, **vast, max_model_len=16)


class Tiny(MinimalEngine):
    @classmethod
    def fit(cls, config):
        return Config(2, 1, 2, 1, 2)


class NothingFits(MinimalEngine):
    @classmethod
    def largest_request(cls, config):
        return 0

    def submit(self, request):
        self.outputs.append(Output(request.id, finish="rejected"))


class InventedCount(MinimalEngine):
    """It leaks on abort, and counts only the blocks of the requests that it still knows."""

    def abort(self, request_id):
        self.sequences.pop(request_id, None)

    def step(self):
        step = super().step()
        held = sum(len(sequence.blocks) for sequence in self.sequences.values())
        return evolve(step, free_blocks=[self.config.num_blocks - held])


class InventedCountOfAVastPool(InventedCount, OutOfReach):
    pass


class HiddenLeak(InventedCount):
    def __init__(self, config, executor):
        def hide(batch):
            return evolve(batch, rows=[evolve(row, blocks=None) for row in batch.rows])

        super().__init__(config, Edited(executor, hide))

    def step(self):
        return Step(super().step().outputs)


def always(kind):
    class Labelled(Reference):
        def __init__(self, config, executor):
            super().__init__(config, Edited(executor, lambda batch: evolve(batch, kind=kind)))

    return Labelled


def blaming(reason):
    class Blaming(Reference):
        def step(self):
            step = super().step()
            return evolve(step, excluded=dict.fromkeys(step.excluded, reason))

    return Blaming


class PrefillsBehindACache(always("prefill")):
    """With a prefix cache, any row may be a prefill."""

    @classmethod
    def fit(cls, config):
        return evolve(config, prefix_cache=True)


class Patient(MinimalEngine):
    profile = evolve(MinimalEngine.profile, patience=10**9)
