"""What the kernel tests share. Importing it skips a module where torch is missing."""

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

torch = pytest.importorskip("torch")

GUARD = 4096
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

    def assert_holds(self, expected):
        assert self.memory[:GUARD].isnan().all(), "wrote before the tensor"
        assert self.memory[-GUARD:].isnan().all(), "wrote past the tensor"
        actual = self.tensor.cpu().double()
        torch.testing.assert_close(actual, expected.double(), rtol=0, atol=0, equal_nan=True)


def strided(tensor, layout):
    """The same values, as a view among NaN such as a fused projection or a transpose gives."""
    tokens, heads, head_size = tensor.shape
    if layout == "fused":
        return tensor.new_full((tokens, heads + 2, head_size), torch.nan)[:, 1:-1].copy_(tensor)
    if layout == "transposed":
        return tensor.new_empty(head_size, heads, tokens).permute(2, 1, 0).copy_(tensor)
    return tensor


layouts = st.sampled_from(["contiguous", "fused", "transposed"])
