"""The kernels in plain torch: their specification, and what runs where there is no CUDA."""

from stepcheck_kernels.twins.attention import paged_attention
from stepcheck_kernels.twins.cache import copy_blocks, rotate_and_write, write_kv
from stepcheck_kernels.twins.layer import activate, add_and_norm
from stepcheck_kernels.twins.sampling import sample

__all__ = [
    "activate",
    "add_and_norm",
    "copy_blocks",
    "paged_attention",
    "rotate_and_write",
    "sample",
    "write_kv",
]
