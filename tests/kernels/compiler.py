"""Compiles the kernels for a GPU that is not here. Run it in a process of its own.

It goes through the real launchers, so tiles, alignment and constants are those of a real call.
Usage: python -m tests.kernels.compiler CAPABILITY
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from stepcheck_kernels import RaggedBatch, gpu

# Type, heads, KV heads, head size, block size and query length: every branch of the tiling.
ATTENTION = [
    (torch.bfloat16, 9, 3, 64, 16, 1),
    (torch.bfloat16, 9, 3, 64, 16, 512),
    (torch.bfloat16, 32, 8, 128, 16, 1),
    (torch.float16, 32, 8, 80, 3, 512),
    (torch.float16, 8, 1, 256, 1, 512),
    (torch.float16, 8, 1, 256, 16, 1),
    (torch.bfloat16, 32, 8, 128, 16, 5),
    (torch.bfloat16, 9, 3, 64, 16, 8),
    (torch.float32, 2, 2, 8, 4, 1),
    (torch.float32, 4, 1, 256, 16, 1),
    (torch.float32, 9, 3, 64, 1, 512),
    (torch.float32, 32, 8, 128, 16, 1),
]


def launch_all():
    for dtype, heads, kv_heads, head_size, block_size, length in ATTENTION:
        cache = torch.empty(16, kv_heads, head_size, dtype=dtype)
        queries = torch.empty(8 * length, heads, head_size, dtype=dtype)
        batch = RaggedBatch.build([length] * 8, [2048] * 8, [range(2048)] * 8, block_size)
        gpu.paged_attention(queries, cache, cache, batch, 1.0)
    cache = torch.empty(16, 3, 64, dtype=torch.bfloat16)
    gpu.write_kv(cache, cache, cache, cache, torch.arange(16))
    gpu.copy_blocks(cache, torch.tensor([[0, 1]]), 8)


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin.name]
        usage = subprocess.check_output(command, text=True)
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
        "wide_async_loads": "cp.async.cg" in ptx,
        "tensor_cores": "mma" in ptx,
        "tf32": "tf32" in ptx,
    }


def main(capability):
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        constants = {name: value for name, value in kwargs.items() if name.isupper()}
        dtype = args[2].dtype if kernel.name == "_attend" else args[0].dtype
        print(json.dumps(resources(kernel) | {"dtype": str(dtype)} | constants))

    triton.JITFunction.run = compile_only
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    launch_all()


if __name__ == "__main__":
    main(int(sys.argv[1]))
