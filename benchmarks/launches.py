"""What can be counted of the CUDA path without a GPU: launches, and the balance of attention.

Usage: python -m benchmarks.launches

The executor runs with the Triton backend on CPU tensors. Its kernels are counted and not run, and
so is each torch operation that would launch one.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from attrs import evolve
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import lengths
from benchmarks.targets import beside
from stepcheck_kernels import dispatch, gpu
from stepcheck_kernels.tiling import Card, Heads, choose_tiling
from stepcheck_kernels.work import FIELDS, list_work
from stepcheck_reference.torch import ModelConfig, Sampling, TorchExecutor, random_model
from stepcheck_reference.torch.loading import TINY
from stepcheck_spec.records import Batch, Config, Row

LAYER_TARGET = 9
BALANCE_TARGET = 2
LLAMA = evolve(TINY, vocab_size=64)
GEMMA = evolve(LLAMA, head_norms=True, output_norms=True, activation="gelu_tanh")
HEADS = Heads(32, 8, 128, torch.bfloat16)
ALLOCATIONS = "empty", "new_empty", "_unsafe_view"


class _Operations(TorchDispatchMode):
    def __init__(self, counts: Counter[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not func.is_view and name not in ALLOCATIONS:
            self._counts[name] += 1
        return func(*args, **kwargs or {})


@contextmanager
def counting() -> Iterator[Counter[str]]:
    """The launches, by name."""
    counts: Counter[str] = Counter()
    with (
        mock.patch.object(dispatch, "_backend", lambda tensor: gpu),
        mock.patch.object(
            triton.JITFunction, "run", lambda f, *_, **__: counts.update([f.__name__])
        ),
        _Operations(counts),
    ):
        yield counts


def step_launches(sizes: ModelConfig, rows: int, sampling: Sampling) -> Counter[str]:
    """Of a step with decodes that are long enough to be cut into parts."""
    config = Config(rows, rows, block_size=512, num_blocks=rows, max_model_len=512)
    executor = TorchExecutor(random_model(sizes, device="cpu"), config, sampling)
    executor.warm_up()
    with counting() as counts:
        executor.run(Batch([Row(str(row), 500, [1], blocks=[row]) for row in range(rows)]))
    return counts


def layer_launches(sizes: ModelConfig) -> int:
    one, two = (step_launches(evolve(sizes, num_layers=n), 2, Sampling()) for n in (1, 2))
    return (two - one).total()


def balance(rows: Sequence[tuple[int, int]]) -> tuple[int, float]:
    """The turns of the longest program on an H100, and of an even share."""
    queries, contexts = np.array(rows).T
    tiling = choose_tiling(HEADS, int(queries.max()), Card.of(torch.device("cpu")))
    items = list_work(tiling, queries, contexts, np.arange(len(rows)), None)
    columns = dict(zip(FIELDS, items.T, strict=True))
    turns = -((columns["start"] - columns["end"]) // tiling.positions)
    return int(turns.max()), turns.sum() * HEADS.kv_count / tiling.programs


def main() -> None:
    for name, sizes in ("Llama", LLAMA), ("Gemma 3", GEMMA):
        launches = beside(layer_launches(sizes), LAYER_TARGET, "{}", at_most=True)
        print(f"Launches in a layer of {name}: {launches}")
    for rows in 2, 256:
        counts = step_launches(LLAMA, rows, Sampling(0.8, top_p=0.9))
        print(f"With top-p on {rows} rows: {counts['_sample']} to sample, {counts.total()} in all")

    print("Turns of the longest attention program, with 32 query and 8 KV heads of 128:")
    for name, batch in {
        "4 decodes at 32k": [(1, 32_768)] * 4,
        "the same and a prompt of 16": [(1, 32_768)] * 4 + [(16, 16)],
        "1 decode at 32k and 63 at 512": [(1, 32_768)] + [(1, 512)] * 63,
        "128 traced decodes": lengths.decodes(128),
        "the same and 2,048 tokens of traced prompts": lengths.decodes(128)
        + lengths.prefills(2048),
    }.items():
        longest, share = balance(batch)
        ratio = beside(longest / share, BALANCE_TARGET, "{:.2f}", at_most=True)
        print(f"  {name}: {longest}; over an even share {ratio}")


if __name__ == "__main__":
    main()
