"""Decode attention against the copy bandwidth, `flex_attention` and SDPA, in one run.

Usage: python -m benchmarks.attention

The peers cannot follow a block table, so they get a contiguous copy of each context, made before
the clock starts. Without a GPU this runs tiny sizes to exercise its own logic, and claims nothing.
"""

import statistics
import sys
import timeit
from collections.abc import Callable

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention

from stepcheck_kernels import RaggedBatch, paged_attention

BLOCK_SIZE = 16
BANDWIDTH_TARGET = 0.7
ERROR_LIMIT = 0.01

Call = Callable[[], Tensor]


@frozen
class Shape:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    contexts: list[int]


# Each reads 400 MB or more, eight times an H100's L2 cache.
GPU_SHAPES = [
    Shape("9/3x64, 256 rows of 2k", 9, 3, 64, [2048] * 256),
    Shape("32/8x128, 64 rows of 2k", 32, 8, 128, [2048] * 64),
    Shape("32/8x128, 4 rows of 32k", 32, 8, 128, [32768] * 4),
    Shape("32/8x128, 128 rows to 2k", 32, 8, 128, [2048 - 15 * row for row in range(128)]),
]
CPU_SHAPES = [Shape("even", 9, 3, 16, [32, 32]), Shape("ragged", 4, 2, 16, [48, 5, 20])]


@frozen
class Inputs:
    queries: Tensor
    """`[rows, heads, 1, head_size]`"""
    keys: Tensor
    """`[rows, kv_heads, longest context, head_size]`, like `values`."""
    values: Tensor
    lengths: Tensor

    @classmethod
    def draw(cls, shape: Shape, device: str) -> "Inputs":
        def normal(heads: int, length: int) -> Tensor:
            size = (len(shape.contexts), heads, length, shape.head_size)
            return torch.randn(size, dtype=torch.bfloat16, device=device)

        keys, values = (normal(shape.kv_heads, max(shape.contexts)) for _ in range(2))
        lengths = torch.tensor(shape.contexts, device=device)
        return cls(normal(shape.heads, 1), keys, values, lengths)

    def mask(self) -> Tensor | None:
        """None where nothing is hidden, since a mask costs the peers their fastest kernels."""
        positions = torch.arange(self.keys.shape[2], device=self.keys.device)
        visible = positions < self.lengths[:, None, None, None]
        return None if visible.all() else visible

    def grouped_queries(self) -> Tensor:
        rows, kv_heads, _, head_size = self.keys.shape
        return self.queries.view(rows, kv_heads, -1, head_size)


def paged(inputs: Inputs) -> Call:
    rows, kv_heads, length, head_size = inputs.keys.shape
    order = torch.randperm(rows * length // BLOCK_SIZE)

    def scatter(dense: Tensor) -> Tensor:
        blocks = dense.transpose(1, 2).reshape(-1, BLOCK_SIZE, kv_heads, head_size)
        return blocks[order.argsort()].flatten(0, 1)

    keys, values = scatter(inputs.keys), scatter(inputs.values)
    tables = order.view(rows, -1).tolist()
    batch = RaggedBatch.build([1] * rows, inputs.lengths.tolist(), tables, BLOCK_SIZE, keys.device)
    return lambda: paged_attention(inputs.queries[:, :, 0], keys, values, batch)


def sdpa(inputs: Inputs) -> Call:
    mask = inputs.mask()
    return lambda: scaled_dot_product_attention(
        inputs.queries, inputs.keys, inputs.values, mask, enable_gqa=True
    )


def sdpa_grouped(inputs: Inputs) -> Call:
    """A group's heads as the queries of one head, which more of SDPA's kernels accept."""
    queries, mask = inputs.grouped_queries(), inputs.mask()
    return lambda: scaled_dot_product_attention(queries, inputs.keys, inputs.values, mask)


def flex(inputs: Inputs) -> Call:
    """Grouped too, because its decoding kernel takes only groups that are a power of two."""
    queries, keys, lengths = inputs.grouped_queries(), inputs.keys, inputs.lengths
    mask = None
    if inputs.mask() is not None:
        mask = create_block_mask(
            lambda row, head, query, position: position < lengths[row],
            len(keys),
            None,
            queries.shape[2],
            keys.shape[2],
            device=keys.device,
        )
    attend: Callable[..., Tensor] = torch.compile(
        flex_attention, dynamic=False, disable=not keys.is_cuda
    )
    return lambda: attend(queries, keys, inputs.values, block_mask=mask)


CONTENDERS = {"paged": paged, "sdpa": sdpa, "sdpa grouped": sdpa_grouped, "flex": flex}


def exact(inputs: Inputs) -> Tensor:
    outputs = []
    for row, length in enumerate(inputs.lengths.tolist()):
        queries = inputs.grouped_queries()[row].double()
        keys, values = (dense[row, :, :length].double() for dense in (inputs.keys, inputs.values))
        outputs.append((queries @ keys.mT * keys.shape[2] ** -0.5).softmax(2) @ values)
    return torch.stack(outputs).flatten(1)


def seconds(call: Call, device: str) -> float:
    """The median time of a call. On a GPU it is replayed from a graph, to leave out the launch."""
    if device == "cpu":
        return statistics.median(timeit.repeat(call, number=1, repeat=3))
    from triton.testing import do_bench_cudagraph

    return float(do_bench_cudagraph(call, rep=20, return_mode="median")) / 1000


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randn(2**10 if device == "cpu" else 2**28, device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: destination.copy_(source), device)


def measure(shape: Shape, device: str) -> dict[str, float]:
    inputs = Inputs.draw(shape, device)
    expected = exact(inputs)
    times = {}
    for name, prepare in CONTENDERS.items():
        call = prepare(inputs)
        errors = (call().flatten(1) - expected).norm(dim=1) / expected.norm(dim=1)
        if not errors.max() < ERROR_LIMIT:
            sys.exit(f"{name} is wrong on {shape.name}: relative error {errors.max():.2g}")
        times[name] = seconds(call, device)
    return times


def report(shape: Shape, times: dict[str, float], bandwidth: float) -> str:
    read = sum(shape.contexts) * 2 * shape.kv_heads * shape.head_size * torch.bfloat16.itemsize
    share = read / times["paged"] / bandwidth
    speedup = min(time for name, time in times.items() if name != "paged") / times["paged"]
    listed = ", ".join(f"{name} {time * 1e6:.0f} us" for name, time in times.items())
    verdict = {True: "met", False: "MISSED"}
    return (
        f"{shape.name}: {listed}\n"
        f"  {share:.0%} of the copy bandwidth (target {verdict[share >= BANDWIDTH_TARGET]}), "
        f"{speedup:.2f} times the best peer's speed (target {verdict[speedup >= 1]})"
    )


def main(device: str) -> None:
    torch.manual_seed(0)
    bandwidth = copy_bandwidth(device)
    if device == "cpu":
        for shape in CPU_SHAPES:
            print(f"{shape.name}: {', '.join(measure(shape, device))} agree with float64")
        print("There is no GPU, so no speed is reported.")
        return
    print(f"{torch.cuda.get_device_name()} copies {bandwidth / 1e12:.2f} TB/s")
    for shape in GPU_SHAPES:
        print(report(shape, measure(shape, device), bandwidth), flush=True)


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
