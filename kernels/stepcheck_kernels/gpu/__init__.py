"""The Triton kernels, behind the same three signatures as the twins."""

from stepcheck_kernels.gpu.attention import paged_attention
from stepcheck_kernels.gpu.cache import copy_blocks, write_kv

__all__ = ["copy_blocks", "paged_attention", "write_kv"]
