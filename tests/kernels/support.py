"""What the kernel tests share. Importing it skips a module where torch is missing."""

from contextlib import contextmanager
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

GUARD = 4096
# The float32 bound is one that TF32 would miss.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 3e-2}
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


class Guarded:
    """A copy of a tensor between two runs of NaN, which stray reads meet and stray writes spoil."""

    def __init__(self, tensor, device):
        size = tensor.numel() + 2 * GUARD
        self.memory = torch.full((size,), torch.nan, dtype=tensor.dtype, device=device)
        self.tensor = self.memory[GUARD:-GUARD].view(tensor.shape).copy_(tensor)

    def assert_contained(self):
        assert self.memory[:GUARD].isnan().all(), "wrote before the tensor"
        assert self.memory[-GUARD:].isnan().all(), "wrote past the tensor"

    def assert_holds(self, expected):
        self.assert_contained()
        actual = self.tensor.cpu().double()
        torch.testing.assert_close(actual, expected.double(), rtol=0, atol=0, equal_nan=True)


@contextmanager
def guarded_allocations():
    """Guards a launcher's own output and scratch too. They start as NaN, so a gap shows."""
    made, original = [], torch.Tensor.new_empty

    def new_empty(like, shape, **options):
        if shape == 0:  # How the interpreter begins its copy of an argument.
            return original(like, shape, **options)
        made.append(Guarded(like.new_full(shape, torch.nan, **options), like.device))
        return made[-1].tensor

    with mock.patch.object(torch.Tensor, "new_empty", new_empty):
        yield
    for each in made:
        each.assert_contained()


def strided(tensor, layout):
    """The same values, as a view among NaN such as a fused projection or a transpose gives."""
    tokens, heads, head_size = tensor.shape
    if layout == "fused":
        return tensor.new_full((tokens, heads + 2, head_size), torch.nan)[:, 1:-1].copy_(tensor)
    if layout == "transposed":
        return tensor.new_empty(head_size, heads, tokens).permute(2, 1, 0).copy_(tensor)
    return tensor


layouts = st.sampled_from(["contiguous", "fused", "transposed"])
