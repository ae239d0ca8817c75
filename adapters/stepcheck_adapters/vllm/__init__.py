"""vLLM's engine core, scheduler and KV cache manager, on a CPU. See docs/vllm.md."""

import os

from stepcheck_adapters.faults import importing
from stepcheck_adapters.offline import pin_to_loopback

pin_to_loopback()
os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL")

with importing("vllm", "0.35.0"):
    from stepcheck_adapters.vllm.engine import VLLM

__all__ = ["VLLM"]
