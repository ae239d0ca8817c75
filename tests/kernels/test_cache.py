from hypothesis import example, given
from hypothesis import strategies as st

from tests.kernels.support import Guarded, dtypes, examples, layouts, strided, torch

slot_shapes = st.sampled_from([(1, 8), (3, 64), (2, 80), (8, 128)])


@examples(30)
@given(
    slots=st.lists(st.integers(-6, 11), unique=True).map(lambda slots: [max(s, -1) for s in slots]),
    shape=slot_shapes,
    dtype=dtypes,
    layout=layouts,
    index_type=st.sampled_from([torch.int32, torch.int64]),
)
def test_write_kv_fills_its_slots_and_no_others(backend, slots, shape, dtype, layout, index_type):
    kernels, device = backend
    torch.manual_seed(0)
    expected = torch.randn(2, 12, *shape).to(dtype)
    caches = [Guarded(half, device) for half in expected]
    keys, values = torch.randn(2, len(slots), *shape).to(dtype)
    for token, slot in enumerate(slots):
        if slot != -1:
            expected[0, slot], expected[1, slot] = keys[token], values[token]

    kernels.write_kv(
        *(cache.tensor for cache in caches),
        strided(keys.to(device), layout),
        values.to(device),
        torch.tensor(slots, dtype=index_type, device=device),
    )

    for cache, half in zip(caches, expected, strict=True):
        cache.assert_holds(half)


@examples(30)
@given(
    copies=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), max_size=6),
    block_size=st.sampled_from([1, 3, 16]),
    planes=st.sampled_from([(), (2, 2)]),
    shape=st.sampled_from([(1, 8), (3, 64)]),
    dtype=dtypes,
)
@example(
    copies=[(0, 1), (1, 2), (3, 0), (2, 3), (4, 4)],
    block_size=16,
    planes=(2, 2),
    shape=(3, 64),
    dtype=torch.bfloat16,
)
def test_copies_apply_in_order(backend, copies, block_size, planes, shape, dtype):
    kernels, device = backend
    torch.manual_seed(0)
    blocks = torch.randn(*planes, 5, block_size, *shape).to(dtype)
    cache = Guarded(blocks.flatten(-4, -3), device)
    origin = list(range(5))
    for source, destination in copies:
        origin[destination] = origin[source]

    kernels.copy_blocks(cache.tensor, torch.tensor(copies, device=device), block_size)

    cache.assert_holds(blocks[..., origin, :, :, :].flatten(-4, -3))
