"""What the interpreter cannot tell: whether the kernels compile, and into what."""

import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("torch")
pytest.importorskip("triton")

from benchmarks.compiler import H100, SHARED_BYTES

KERNELS = "activate add_and_norm attend copy_blocks rotate_and_write sample write_kv"


@pytest.mark.parametrize("capability", SHARED_BYTES)
def test_kernels_compile_within_the_cards_means(capability):
    printed = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.compiler", str(capability)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in printed.splitlines()]

    names = KERNELS.split() if capability == H100 else ["attend"]
    assert {kernel["name"] for kernel in kernels} == {f"_{name}" for name in names}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_BYTES[capability] - 1024, kernel
        assert kernel["stack"] == 0, f"spills registers: {kernel}"
        assert not kernel["tf32"], kernel
        if kernel["name"] == "_attend":
            assert kernel["wide_async_loads"], kernel
            assert kernel["tensor_cores"] == (kernel["dtype"] != "torch.float32"), kernel
