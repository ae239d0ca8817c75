"""The Triton kernels, behind the same signatures as the twins."""

from stepcheck_kernels.gpu.attention import paged_attention
from stepcheck_kernels.gpu.cache import copy_blocks, rotate_and_write, write_kv
from stepcheck_kernels.gpu.layer import activate, add_and_norm
from stepcheck_kernels.gpu.sampling import sample

__all__ = [
    "activate",
    "add_and_norm",
    "copy_blocks",
    "paged_attention",
    "rotate_and_write",
    "sample",
    "write_kv",
]
