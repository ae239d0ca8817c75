"""GPU kernels and their plain torch twins. They know tensors, not requests.

A cache is a contiguous tensor of shape `[slots, kv_heads, head_size]`. Block `b` of a table is the
slots from `b * block_size` on, so one cache serves any block size, and a list of slots is a table
with blocks of one. CUDA tensors go to Triton and all others to the twins.
"""

from stepcheck_kernels.dispatch import (
    activate,
    add_and_norm,
    copy_blocks,
    paged_attention,
    rotate_and_write,
    sample,
    write_kv,
)
from stepcheck_kernels.ragged import RaggedBatch

__all__ = [
    "RaggedBatch",
    "activate",
    "add_and_norm",
    "copy_blocks",
    "paged_attention",
    "rotate_and_write",
    "sample",
    "write_kv",
]
