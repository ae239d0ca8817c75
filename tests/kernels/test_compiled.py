"""What the interpreter cannot tell: whether the kernels compile, and into what."""

import json
import os
import subprocess
import sys

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("triton")

SHARED_MEMORY_LIMIT = 99 * 1024
"""The least that a card from sm_80 to sm_90 gives a program: that of sm_86 and sm_89."""


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile_within_the_cards_means(capability):
    printed = subprocess.check_output(
        [sys.executable, "-m", "tests.kernels.compiler", str(capability)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in printed.splitlines()]

    assert {k["name"] for k in kernels} == {"_attend", "_merge", "_write_kv", "_copy_blocks"}
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY_LIMIT, kernel
        assert kernel["stack"] == 0, f"spills registers: {kernel}"
        assert not kernel["tf32"], kernel
        if kernel["name"] == "_attend":
            assert kernel["wide_async_loads"], kernel
            assert kernel["tensor_cores"] == (kernel["dtype"] != "torch.float32"), kernel


@pytest.mark.parametrize(
    ("rows", "context", "split"), [(1, 8192, True), (256, 8192, False), (1, 200, False)]
)
def test_only_few_long_rows_are_split(rows, context, split):
    from stepcheck_kernels import RaggedBatch
    from stepcheck_kernels.gpu.tiling import choose_tiling

    batch = RaggedBatch.build([1] * rows, [context] * rows, [range(512)] * rows, 16)
    tiling = choose_tiling(torch.empty(rows, 9, 64, dtype=torch.bfloat16), 3, batch)
    assert (tiling.splits > 1) == split
