"""The host's time for a decode step, which a GPU hides only while its own step takes longer.

Usage: python -m benchmarks.host

The reference scheduler drives the executor, on a model whose forward pass does nothing. The
contexts take turns, step by step, so a busy machine slows them alike. Times are CPU time.
"""

import random
import statistics
import time
from collections.abc import Sequence

import torch
from attrs import evolve, frozen
from torch import Tensor

from benchmarks.targets import beside
from stepcheck_reference import Scheduler
from stepcheck_reference.torch import Llama, TorchExecutor
from stepcheck_reference.torch.loading import TINY, RandomWeights
from stepcheck_spec.records import Batch, Config, Request, Sampled

ROWS = 256
CONTEXTS = 512, 8192, 32_768
STEPS = 96
BLOCK_SIZE = 16
CHOICES = 4
GROWTH_TARGET = 1.3
"""The longest context's time over the shortest one's."""
SIZES = evolve(TINY, vocab_size=1000, num_layers=1, num_heads=1, num_kv_heads=1, head_size=2)
CASES = {"no drafts": (0, False), "3 drafts, most wrong": (3, False), "3 drafts, right": (3, True)}
"""The drafts, and whether the model repeats itself. If so, tables grow four times as often."""


class IdleModel(Llama):
    """It picks one of a few tokens by the position alone."""

    def __init__(self, length: int, repeats: bool) -> None:
        super().__init__(SIZES, RandomWeights(0, torch.float32, torch.device("cpu")))
        noise = torch.randint(CHOICES, (length,), generator=torch.Generator().manual_seed(0))
        self._script = torch.arange(length) % CHOICES if repeats else noise

    def hidden_states(self, tokens: Tensor, positions: Tensor, caches: object) -> Tensor:
        return self._script.index_select(0, positions)

    def logits(self, hidden: Tensor) -> Tensor:
        return torch.eye(CHOICES).index_select(0, hidden)


class TimedExecutor(TorchExecutor):
    seconds = 0.0
    """For the last batch, with the reading of its results."""

    def run(self, batch: Batch) -> Sequence[Sampled]:
        started = time.process_time()
        results = super().run(batch)
        results[0]
        self.seconds = time.process_time() - started
        return results


@frozen
class Times:
    """Medians, in milliseconds."""

    step: float
    executor: float


def decoding(
    rows: int, context: int, drafts: int, repeats: bool
) -> tuple[Scheduler, TimedExecutor]:
    """A scheduler with all its rows past their prefill. They cross block edges in turn."""
    new_tokens = (rows + 2 * STEPS) * (1 + drafts)
    longest = context + BLOCK_SIZE + new_tokens
    blocks = rows * -(-longest // BLOCK_SIZE)
    config = Config(
        16 * longest, rows, BLOCK_SIZE, blocks, longest, prefix_cache=True, draft_tokens=drafts
    )
    model = IdleModel(longest, repeats)
    executor = TimedExecutor(model, config)
    scheduler = Scheduler(config, executor)
    text = random.Random(0).choices(range(SIZES.vocab_size), k=longest)
    for row in range(rows):
        prompt = (row, *text[: context + row % BLOCK_SIZE])
        scheduler.submit(Request(str(row), prompt, new_tokens - 1))
    while len(scheduler.step().outputs) < rows:
        pass
    return scheduler, executor


def measure(rows: int, contexts: Sequence[int], drafts: int, repeats: bool) -> list[Times]:
    engines = [decoding(rows, context, drafts, repeats) for context in contexts]
    samples: list[list[tuple[float, float]]] = [[] for _ in contexts]
    for _ in range(STEPS):
        for (scheduler, executor), own in zip(engines, samples, strict=True):
            started = time.process_time()
            served = len(scheduler.step().outputs)
            own.append((time.process_time() - started, executor.seconds))
            assert served == rows
    return [
        Times(*(1000 * statistics.median(column) for column in zip(*own, strict=True)))
        for own in samples
    ]


def main(rows: int = ROWS, contexts: Sequence[int] = CONTEXTS) -> None:
    torch.set_num_threads(1)
    for name, case in CASES.items():
        times = measure(rows, contexts, *case)
        print(f"{rows} decode rows, {name}:")
        for context, each in zip(contexts, times, strict=True):
            print(
                f"  at {context:,}: {each.step:.2f} ms, of which the executor {each.executor:.2f}"
            )
        growth = beside(times[-1].step / times[0].step, GROWTH_TARGET, "{:.2f}", at_most=True)
        own = times[-1].executor / times[0].executor
        print(f"  longest over shortest: {growth}; in the executor {own:.2f}", flush=True)


if __name__ == "__main__":
    main()
