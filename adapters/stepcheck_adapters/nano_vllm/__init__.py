"""Whichever nano-vllm is importable, upstream or a fork, on a CPU.

See docs/how-to/engines/nano-vllm.md.
"""

from stepcheck_adapters.nano_vllm.engine import NanoVLLM

__all__ = ["NanoVLLM"]
