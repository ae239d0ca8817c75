import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import (
    TOLERANCE,
    Guarded,
    dtypes,
    examples,
    guarded_allocations,
    layouts,
    needs_gpu,
    strided,
    torch,
)

# isort: split
from stepcheck_kernels import RaggedBatch, copy_blocks, paged_attention, write_kv
from stepcheck_kernels.tiling import Heads


@attrs.frozen
class Case:
    rows: list[tuple[int, int]]
    """Query length and context length."""
    heads: tuple[int, int, int] = (9, 3, 64)
    """Query heads, KV heads and head size."""
    block_size: int = 16
    dtype: torch.dtype = torch.float32
    layout: str = "contiguous"
    scale: float | None = None
    shared_prefix: bool = False
    window: int | None = None


def dense_attention(queries, keys, values, scale, window=None):
    group = queries.shape[1] // keys.shape[1]
    keys, values = (tensor.double().repeat_interleave(group, 1) for tensor in (keys, values))
    scores = torch.einsum("qhc,khc->hqk", queries.double(), keys) * scale
    visible = torch.ones(len(queries), len(keys), dtype=torch.bool).tril(len(keys) - len(queries))
    if window:
        visible = visible.triu(len(keys) - len(queries) - window + 1)
    return torch.einsum("hqk,khc->qhc", scores.masked_fill(~visible, -torch.inf).softmax(2), values)


def scatter(case):
    """Shuffled block tables, each row's slots, and caches that hold NaN wherever no row reads."""
    size = case.block_size
    counts = [-(-context // size) for _, context in case.rows]
    # Block 0 stays unused, since that is where the padding of a table points.
    tables = [part.tolist() for part in (torch.randperm(sum(counts)) + 1).split(counts)]
    if case.shared_prefix:
        for table in tables[1:]:
            shared = min(len(table), len(tables[0])) // 2
            table[:shared] = tables[0][:shared]
    slots = [
        [table[position // size] * size + position % size for position in range(context)]
        for table, (_, context) in zip(tables, case.rows, strict=True)
    ]
    caches = torch.full((2, (sum(counts) + 1) * size, *case.heads[1:]), torch.nan, dtype=case.dtype)
    for number, (queries, context) in enumerate(case.rows):
        if case.window:
            slots[number] = slots[number][max(0, context - queries - case.window + 1) :]
        row = slots[number]
        caches[:, row] = torch.randn(2, len(row), *case.heads[1:]).to(case.dtype)
    return tables, slots, caches


def check(backend, case):
    kernels, device = backend
    torch.manual_seed(0)
    heads, _, head_size = case.heads
    query_lengths, context_lengths = zip(*case.rows, strict=True)
    tables, slots, caches = scatter(case)
    # Large queries make a few keys matter, so that a wrong one cannot vanish in the average.
    queries = (3 * torch.randn(sum(query_lengths), heads, head_size)).to(case.dtype)
    scale = case.scale or head_size**-0.5
    expected = [
        dense_attention(own, *caches[:, row], scale, case.window)
        if row
        else torch.zeros_like(own).double()
        for own, row in zip(queries.split(query_lengths), slots, strict=True)
    ]
    guarded = [Guarded(cache, device) for cache in caches]
    batch = RaggedBatch.build(
        query_lengths, context_lengths, tables, case.block_size, device, window=case.window
    )
    queries = strided(queries.to(device), case.layout)

    with guarded_allocations():
        output = kernels.paged_attention(queries, *(g.tensor for g in guarded), batch, case.scale)

    assert output.dtype == case.dtype
    assert output.is_contiguous()
    tolerance = TOLERANCE[case.dtype]
    torch.testing.assert_close(
        output.cpu().double(), torch.cat(expected), rtol=tolerance, atol=tolerance
    )
    for cache, before in zip(guarded, caches, strict=True):
        cache.assert_holds(before)
    heads = Heads(*case.heads, case.dtype)
    assert not (len(queries) and batch.work(heads).arrivals.any()), "the next layer would miscount"


def rows(query_lengths, pasts):
    return st.tuples(query_lengths, pasts).map(lambda pair: (pair[0], sum(pair)))


pasts = st.integers(0, 70) | st.sampled_from([15, 31, 63, 64, 127, 128, 256, 300])
decodes = rows(st.integers(1, 4), pasts) | st.sampled_from([(1, 0), (0, 0), (3, 0)])
chunks = rows(st.integers(5, 30), pasts)


@examples(30)
@given(
    st.builds(
        Case,
        rows=st.lists(decodes, min_size=1, max_size=4)
        | st.lists(decodes | chunks, min_size=2, max_size=4),
        heads=st.sampled_from([(9, 3, 64), (2, 2, 8), (4, 2, 24), (7, 1, 80), (4, 1, 128)]),
        block_size=st.sampled_from([1, 3, 16, 256]),
        dtype=dtypes,
        layout=layouts,
        scale=st.sampled_from([None, 0.05]),
        shared_prefix=st.booleans(),
        window=st.sampled_from([None, None, 1, 5, 64, 200]),
    )
)
def test_attention_matches_dense_float64(backend, case):
    check(backend, case)


CORNERS = {
    "split-with-empty-parts": Case([(1, 700), (1, 1), (1, 0)], dtype=torch.bfloat16),
    "split-between-drafts": Case([(4, 514)], heads=(3, 1, 64), dtype=torch.float16),
    "split-mixed": Case([(1, 300), (25, 270), (0, 0), (2, 0)], (3, 1, 64), 3, torch.float16),
    "many-splits": Case([(1, 2600)], heads=(2, 1, 16), dtype=torch.float16),
    "prefill-off-the-diagonal": Case([(70, 330)], (4, 1, 128), dtype=torch.bfloat16),
    "prefill-inside-a-window": Case([(70, 500)], (4, 1, 128), dtype=torch.float16, window=230),
    "part-that-some-lanes-cannot-see": Case([(16, 400)], (1, 1, 128), window=20),
    "group-wider-than-a-tile": Case([(1, 9), (2, 40)], heads=(20, 1, 16)),
    "widest-head": Case([(5, 40)], heads=(4, 1, 256), dtype=torch.bfloat16),
    "only-padding": Case([(1, 0), (1, 0)]),
    "no-tokens": Case([(0, 0)]),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corner(backend, name):
    check(backend, CORNERS[name])


def test_slots_past_two_to_the_31_elements(backend):
    kernels, device = backend
    slot = 2**31 // 64 + 5
    cache = torch.empty(slot + 2, 1, 64, dtype=torch.float16, device=device)  # Barely touched.
    value = torch.linspace(-1, 1, 64, device=device).half().view(1, 1, 64)

    kernels.write_kv(cache, cache, value, value, torch.tensor([slot], device=device).int())
    kernels.copy_blocks(cache, torch.tensor([[slot, slot + 1]], device=device).int(), 1)
    batch = RaggedBatch.build([1], [1], [[slot + 1]], 1, device)

    assert kernels.paged_attention(value, cache, cache, batch).equal(value)


@needs_gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
def test_a_batch_that_fills_the_gpu(dtype):
    import stepcheck_kernels

    rows = [(300, 900), (1, 9000), *((1 + row % 3, 5 + 7 * row) for row in range(150))]
    check((stepcheck_kernels, "cuda"), Case(rows, dtype=dtype))


@needs_gpu
def test_parts_merge_alike_whichever_arrives_last():
    torch.manual_seed(0)
    cache = torch.randn(2, 2**15, 8, 128, device="cuda").bfloat16()
    batch = RaggedBatch.build([1, 1], [2**15, 5000], [range(2**11)] * 2, 16, "cuda")
    # Two inputs take turns, so that a part left over from the last launch is a wrong one.
    inputs = torch.randn(2, 2, 32, 128, device="cuda").bfloat16()
    outputs = torch.stack([paged_attention(inputs[n % 2], *cache, batch) for n in range(400)])
    assert outputs[2:].equal(outputs[:-2])


@needs_gpu
def test_a_graph_follows_its_refilled_buffers():
    torch.manual_seed(0)
    cache = torch.randn(2, 1024, 3, 64, device="cuda")
    queries, keys, values = torch.randn(2, 15, 64, device="cuda").split([9, 3, 3], 1)
    slots, copies = torch.tensor([-1, -1]).cuda(), torch.tensor([[0, 0]]).cuda()
    batch = RaggedBatch.build([1, 1], [1024, 1024], [range(64)] * 2, 16, "cuda")

    def step():
        copy_blocks(cache, copies, 16)
        write_kv(*cache, keys, values, slots)
        return paged_attention(queries, *cache, batch)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    expected = cache.cpu()
    expected[:, 16:32] = expected[:, 800:816]
    expected[0, 299], expected[1, 299] = keys[0].cpu(), values[0].cpu()
    heads = Heads(9, 3, 64, torch.float32)
    items = RaggedBatch.build([1, 1], [300, 0], [range(64)] * 2, 16, "cuda").work(heads).items
    batch.work(heads).items.zero_()[: len(items)] = items
    slots.copy_(torch.tensor([299, -1]))
    copies.copy_(torch.tensor([[50, 1]]))
    graph.replay()

    dense = dense_attention(queries[:1].cpu(), *expected[:, :300], 64**-0.5)
    torch.testing.assert_close(output[:1].cpu(), dense.float())
    assert not output[1].any()
