"""Paged attention against the copy bandwidth and the best dense attention, in one run.

Usage: python -m benchmarks.attention [decode] [prefill]

The peers cannot follow a block table, so they get a contiguous copy of each context, made before
the clock starts. Without a GPU this runs tiny sizes to exercise its own logic, and claims nothing.
"""

import statistics
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from benchmarks import lengths
from benchmarks.targets import beside
from stepcheck_kernels import RaggedBatch, paged_attention

BLOCK_SIZE = 16
BANDWIDTH_TARGET = 0.85
PREFILL_TARGET = 0.7
ERROR_LIMIT = 0.01

Call = Callable[[], Tensor]


@frozen
class Shape:
    name: str
    heads: int
    kv_heads: int
    head_size: int
    rows: list[tuple[int, int]]
    """Query length and context length."""

    @property
    def bytes_read(self) -> int:
        positions = sum(context for _, context in self.rows)
        return positions * 2 * self.kv_heads * self.head_size * torch.bfloat16.itemsize

    @property
    def operations(self) -> int:
        """Two products, of a multiplication and an addition, for each pair that is not masked."""
        pairs = sum(count * context - count * (count - 1) // 2 for count, context in self.rows)
        return 4 * pairs * self.heads * self.head_size


# Each reads 400 MB or more, eight times an H100's L2 cache.
DECODES = [
    Shape("32/8x128, 128 traced rows", 32, 8, 128, lengths.decodes(128)),
    Shape("32/8x128, 64 rows of 2k", 32, 8, 128, [(1, 2048)] * 64),
    Shape("32/8x128, 4 rows of 32k", 32, 8, 128, [(1, 32_768)] * 4),
    Shape("32/8x128, the same and a prompt of 16", 32, 8, 128, [(1, 32_768)] * 4 + [(16, 16)]),
    Shape("9/3x64, 256 rows of 2k", 9, 3, 64, [(1, 2048)] * 256),
]
PREFILLS = [
    Shape("32/8x128, 2 prompts of 4k", 32, 8, 128, [(4096, 4096)] * 2),
    Shape("32/8x128, 8k tokens of traced prompts", 32, 8, 128, lengths.prefills(8192)),
    Shape("9/3x64, 8 prompts of 2k", 9, 3, 64, [(2048, 2048)] * 8),
]
TINY_DECODE = Shape("tiny decode", 4, 2, 16, [(1, 48), (1, 5), (1, 20)])
TINY_PREFILL = Shape("tiny prefill", 9, 3, 16, [(32, 32), (7, 7)])


@frozen
class Inputs:
    """For each row, `[length, heads, head_size]`."""

    queries: list[Tensor]
    keys: list[Tensor]
    values: list[Tensor]

    @classmethod
    def draw(cls, shape: Shape, device: str) -> "Inputs":
        normal = partial(torch.randn, dtype=torch.bfloat16, device=device)
        queries = [normal(count, shape.heads, shape.head_size) for count, _ in shape.rows]
        keys, values = (
            [normal(context, shape.kv_heads, shape.head_size) for _, context in shape.rows]
            for _ in range(2)
        )
        return cls(queries, keys, values)

    def padded(self) -> list[Tensor]:
        """Queries, keys and values, each `[rows, heads, longest, head_size]`."""
        parts = self.queries, self.keys, self.values
        return [pad_sequence(part, batch_first=True).transpose(1, 2).contiguous() for part in parts]

    def exact_last_tokens(self) -> Tensor:
        """In float64. A row's last token sees its whole context."""
        outputs = []
        for queries, keys, values in zip(self.queries, self.keys, self.values, strict=True):
            _, kv_heads, head_size = keys.shape
            last = queries[-1].double().view(kv_heads, -1, head_size)
            weights = (last @ keys.double().permute(1, 2, 0) * head_size**-0.5).softmax(2)
            outputs.append((weights @ values.double().transpose(0, 1)).flatten())
        return torch.stack(outputs)


@frozen
class Contender:
    name: str
    call: Call
    last_tokens: Callable[[Tensor], Tensor]
    """Picks each row's last token from the output."""


def paged(inputs: Inputs) -> Contender:
    counts, contexts = (list(map(len, part)) for part in (inputs.queries, inputs.keys))
    blocks = [-(-context // BLOCK_SIZE) for context in contexts]
    tables = torch.split(torch.randperm(sum(blocks)), blocks)
    slots = [(table[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten() for table in tables]
    used = torch.cat([own[:context] for own, context in zip(slots, contexts, strict=True)])
    queries, some = torch.cat(inputs.queries), inputs.keys[0]
    keys, values = some.new_zeros(2, sum(blocks) * BLOCK_SIZE, *some.shape[1:])
    keys[used], values[used] = torch.cat(inputs.keys), torch.cat(inputs.values)
    lists = [table.tolist() for table in tables]
    batch = RaggedBatch.build(counts, contexts, lists, BLOCK_SIZE, keys.device)
    call = partial(paged_attention, queries, keys, values, batch)
    return Contender("paged", call, lambda output: output[batch.query_starts[1:] - 1])


def decode_peers(inputs: Inputs) -> Iterator[Contender]:
    """A group's heads pose as the queries of one head, which more of their kernels accept."""
    if any(len(queries) > 1 for queries in inputs.queries):
        return
    queries, keys, values = inputs.padded()
    rows, kv_heads, longest, head_size = keys.shape
    queries = queries.view(rows, kv_heads, -1, head_size)
    contexts = torch.tensor(list(map(len, inputs.keys)), device=keys.device)
    mask = blocks = None  # Where nothing is hidden, a mask would cost them their fastest kernels.
    if contexts.min() < longest:
        mask = torch.arange(longest, device=keys.device) < contexts[:, None, None, None]
        blocks = create_block_mask(
            lambda row, head, query, position: position < contexts[row],
            rows,
            None,
            queries.shape[2],
            longest,
            device=keys.device,
        )
    flex: Callable[..., Tensor] = torch.compile(
        flex_attention, dynamic=False, disable=not keys.is_cuda
    )
    sdpa = partial(scaled_dot_product_attention, queries, keys, values, mask)
    yield Contender("sdpa", sdpa, torch.clone)
    yield Contender("flex", partial(flex, queries, keys, values, block_mask=blocks), torch.clone)


def prefill_peers(inputs: Inputs) -> Iterator[Contender]:
    """SDPA's fused kernels, on whole prompts that are padded to the longest."""
    queries, keys, values = inputs.padded()
    rows, lasts = list(range(len(queries))), [len(own) - 1 for own in inputs.queries]

    def attend(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(
                queries, keys, values, is_causal=True, enable_gqa=True
            )

    backends = {"flash": SDPBackend.FLASH_ATTENTION}
    if keys.is_cuda:
        backends["cudnn"] = SDPBackend.CUDNN_ATTENTION
    for name, backend in backends.items():
        yield Contender(name, partial(attend, backend), lambda output: output[rows, :, lasts])


def seconds(call: Call, device: str) -> float:
    """The median time of a call. On a GPU it is replayed from a graph, to leave out the launch."""
    if device == "cpu":
        return statistics.median(timeit.repeat(call, number=1, repeat=3))
    from triton.testing import do_bench_cudagraph

    return float(do_bench_cudagraph(call, rep=20, return_mode="median")) / 1000


def copy_bandwidth(device: str) -> float:
    """Bytes read plus bytes written, per second."""
    source = torch.randn(2**28, device=device)
    destination = torch.empty_like(source)
    return 2 * source.nbytes / seconds(lambda: destination.copy_(source), device)


def measure(
    shape: Shape, peers: Callable[[Inputs], Iterator[Contender]], device: str
) -> dict[str, float]:
    inputs = Inputs.draw(shape, device)
    expected = inputs.exact_last_tokens()
    times = {}
    for contender in paged(inputs), *peers(inputs):
        outputs = contender.last_tokens(contender.call()).flatten(1)
        error = ((outputs - expected).norm(dim=1) / expected.norm(dim=1)).max()
        if not error < ERROR_LIMIT:
            sys.exit(f"{contender.name} is wrong on {shape.name}: relative error {error:.2g}")
        times[contender.name] = seconds(contender.call, device)
    return times


def report_decode(shape: Shape, times: dict[str, float], bandwidth: float) -> str:
    share = beside(shape.bytes_read / times["paged"] / bandwidth, BANDWIDTH_TARGET, "{:.0%}")
    return f"{_listed(shape, times)}\n  of the copy bandwidth: {share}"


def report_prefill(shape: Shape, times: dict[str, float]) -> str:
    """A peer is credited with its padding, so that ragged rows do not flatter us."""
    longest = max(context for _, context in shape.rows)
    padded = Shape("", shape.heads, shape.kv_heads, shape.head_size, [(longest, longest)])
    peer_time = min(time for name, time in times.items() if name != "paged")
    ours, best = shape.operations / times["paged"], len(shape.rows) * padded.operations / peer_time
    share = beside(ours / best, PREFILL_TARGET, "{:.0%}")
    return f"{_listed(shape, times)}\n  {ours / 1e12:.0f} TFLOP/s; of the best dense rate: {share}"


def _listed(shape: Shape, times: dict[str, float]) -> str:
    return f"{shape.name}: " + ", ".join(f"{name} {t * 1e6:.0f} us" for name, t in times.items())


def main(device: str, parts: Sequence[str] = ("decode", "prefill")) -> None:
    torch.manual_seed(0)
    if device == "cpu":
        for shape, peers in (TINY_DECODE, decode_peers), (TINY_PREFILL, prefill_peers):
            print(f"{shape.name}: {', '.join(measure(shape, peers, device))} agree with float64")
        print("There is no GPU, so no speed is reported.")
        return
    bandwidth = copy_bandwidth(device)
    print(f"{torch.cuda.get_device_name()} copies {bandwidth / 1e12:.2f} TB/s")
    for shape in DECODES if "decode" in parts else ():
        print(report_decode(shape, measure(shape, decode_peers, device), bandwidth))
    for shape in PREFILLS if "prefill" in parts else ():
        print(report_prefill(shape, measure(shape, prefill_peers, device)))


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - {"decode", "prefill"}:
        sys.exit(f"the parts are decode and prefill, not {min(unknown)}")
    main("cuda" if torch.cuda.is_available() else "cpu", sys.argv[1:] or ("decode", "prefill"))
