"""Compiles the kernels for a GPU that is not here, and prints their registers and spills.

Usage: python -m benchmarks.compiler CAPABILITY

It goes through the real launchers, so tiles, alignment and constants are those of a real call. It
replaces Triton's driver, and so needs a process of its own. `stack` is the bytes spilled.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from stepcheck_kernels import RaggedBatch, gpu
from stepcheck_kernels.tiling import KIB, Card

H100 = 90
SHARED_BYTES = {80: 164 * KIB, 89: 100 * KIB, H100: 228 * KIB}
"""Of a multiprocessor, by compute capability. A program may have all but 1 KiB of it."""

# Type, heads, KV heads, head size, block size, query length and window: every kind of tile.
ATTENTION = [
    (torch.bfloat16, 9, 3, 64, 16, 1, None),
    (torch.bfloat16, 9, 3, 64, 16, 8, None),
    (torch.bfloat16, 9, 3, 64, 16, 512, None),
    (torch.bfloat16, 32, 8, 128, 16, 1, None),
    (torch.bfloat16, 32, 8, 128, 16, 5, 4096),
    (torch.bfloat16, 32, 8, 128, 16, 512, None),
    (torch.float16, 32, 8, 80, 3, 512, 4096),
    (torch.float16, 8, 1, 256, 16, 4, 512),
    (torch.float16, 8, 1, 256, 1, 512, 512),
    (torch.float32, 2, 2, 8, 4, 1, 5),
    (torch.float32, 9, 3, 64, 1, 512, None),
    (torch.float32, 4, 1, 256, 16, 1, None),
]


def launch_attention(half_only: bool) -> None:
    for dtype, heads, kv_heads, head_size, block_size, length, window in ATTENTION:
        if half_only and dtype == torch.float32:
            continue
        cache = torch.empty(16, kv_heads, head_size, dtype=dtype)
        queries = torch.empty(length, heads, head_size, dtype=dtype)
        batch = RaggedBatch.build([length], [2048], [range(2048)], block_size, window=window)
        gpu.paged_attention(queries, cache, cache, batch, 1.0)


def launch_others() -> None:
    cache, slots = torch.empty(16, 8, 128, dtype=torch.bfloat16), torch.arange(16).int()
    gpu.write_kv(cache, cache, cache, cache, slots)
    gpu.copy_blocks(cache, torch.tensor([[0, 1]]), 8)
    projected, rotation = cache.new_empty(16, 48, 128), torch.empty(16, 2, 64)
    gpu.rotate_and_write(cache, cache, projected, rotation, slots, torch.empty(2, 128), 1e-6)
    hidden, weight = cache.new_empty(16, 5376), torch.empty(5376)
    gpu.add_and_norm(hidden, hidden, weight, 1e-6, weight)
    gpu.activate(hidden, "gelu_tanh")
    gpu.sample(cache.new_empty(2, 151_936), torch.empty(2, 2).int(), 0.7, 0.9)


def resources(kernel: Any) -> dict[str, Any]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    found = dict(re.findall(r"(REG|STACK):(\d+)", usage))
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(found["REG"]),
        "stack": int(found["STACK"]),
        "wide_async_loads": "cp.async.cg" in ptx,
        "tensor_cores": "mma" in ptx,
        "tf32": "tf32" in ptx,
    }


def main(capability: int) -> None:
    run = triton.JITFunction.run

    def compile_only(self: Any, *args: Any, warmup: bool, **kwargs: Any) -> None:
        kernel = run(self, *args, warmup=True, **kwargs)
        constants = {name: value for name, value in kwargs.items() if name.isupper()}
        print(json.dumps(resources(kernel) | {"dtype": str(args[0].dtype)} | constants))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    card = Card(multiprocessors=100, shared_bytes=SHARED_BYTES[capability])
    with mock.patch.object(Card, "of", return_value=card):
        launch_attention(half_only=capability != H100)
        if capability == H100:  # The rest does not depend on the card, so once is enough.
            launch_others()


if __name__ == "__main__":
    main(int(sys.argv[1]))
