"""The fused operations, against their formulas in float64."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.support import TOLERANCE, Guarded, dtypes, examples, guarded_allocations, torch

EPSILON = 0.01
sizes = st.sampled_from([1, 24, 576, 1100])


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def norm(values, weight):
    return values * (values.square().mean(-1, keepdim=True) + EPSILON) ** -0.5 * weight


def on(device, *tensors):
    return [None if each is None else Guarded(each, device).tensor for each in tensors]


def assert_near(actual, expected, dtype):
    assert actual.dtype == dtype
    bound = TOLERANCE[dtype]
    torch.testing.assert_close(
        actual.cpu().double(), expected, rtol=bound, atol=bound, equal_nan=True
    )


@examples(15)
@given(size=sizes, dtype=dtypes, kind=st.sampled_from(["no update", "update", "normed update"]))
def test_add_and_norm(backend, size, dtype, kind):
    kernels, device = backend
    torch.manual_seed(0)
    hidden, update = normal(2, 3, size, dtype=dtype)
    weight, update_weight = normal(2, size)
    added = {
        "no update": 0,
        "update": update,
        "normed update": norm(update.double(), update_weight),
    }
    expected = hidden.double() + added[kind]
    update = None if kind == "no update" else update
    update_weight = update_weight if kind == "normed update" else None
    *first, update_weight = on(device, hidden, update, weight, update_weight)

    with guarded_allocations():
        total, normed = kernels.add_and_norm(*first, EPSILON, update_weight)

    assert_near(total, expected, dtype)
    assert_near(normed, norm(total.cpu().double(), weight), dtype)
    assert first[0].cpu().equal(hidden)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")
@examples(12)
@given(size=sizes, dtype=dtypes, activation=st.sampled_from(["silu", "gelu_tanh"]))
def test_activate(backend, size, dtype, activation):
    kernels, device = backend
    torch.manual_seed(0)
    gate_up = (3 * normal(2, 2 * size)).to(dtype)
    gate, up = gate_up.double().chunk(2, dim=1)
    opening = gate.sigmoid()
    if activation == "gelu_tanh":
        opening = (1 + (math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)).tanh()) / 2

    with guarded_allocations():
        product = kernels.activate(*on(device, gate_up), activation)

    assert_near(product, gate * opening * up, dtype)


@examples(15)
@given(
    heads=st.sampled_from([(1, 1, 2), (9, 3, 64), (4, 2, 80), (8, 8, 16)]),
    dtype=dtypes,
    with_norms=st.booleans(),
)
def test_rotate_and_write(backend, heads, dtype, with_norms):
    kernels, device = backend
    torch.manual_seed(0)
    (count, kv_count, size), slots = heads, torch.tensor([3, -1, 0], dtype=torch.int32)
    projected, angles = normal(3, count + 2 * kv_count, size, dtype=dtype), normal(3, size // 2)
    norms = normal(2, size) if with_norms else None
    queries, keys, values = projected.double().split([count, kv_count, kv_count], dim=1)
    if with_norms:
        queries, keys = norm(queries, norms[0]), norm(keys, norms[1])

    def turn(heads):
        turned = torch.complex(*heads.chunk(2, dim=2)) * (1j * angles[:, None]).exp()
        return torch.cat([turned.real, turned.imag], dim=2)

    expected = torch.full((2, 5, kv_count, size), torch.nan, dtype=torch.float64)
    caches = [Guarded(half.to(dtype), device) for half in expected]
    expected[0, [3, 0]], expected[1, [3, 0]] = turn(keys)[[0, 2]], values[[0, 2]]
    projected, rotation, norms = on(
        device, projected, torch.stack([angles.cos(), angles.sin()], 1), norms
    )

    with guarded_allocations():
        turned = kernels.rotate_and_write(
            *(cache.tensor for cache in caches),
            projected,
            rotation,
            slots.to(device),
            norms,
            EPSILON,
        )

    assert_near(turned, turn(queries), dtype)
    assert_near(caches[0].tensor, expected[0], dtype)
    caches[0].assert_contained()
    caches[1].assert_holds(expected[1])
