"""vLLM's engine core, scheduler and KV cache manager, on a CPU. See docs/how-to/engines/vllm.md."""

import logging
import os

from stepcheck_adapters.api_drift import importing
from stepcheck_adapters.offline import pin_to_loopback

pin_to_loopback()
# Newer releases leave their logger alone until a server starts, so set both.
logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL"))

with importing("vllm", "0.35.0"):
    from stepcheck_adapters.vllm.engine import VLLM
    from stepcheck_adapters.vllm.start_up import warm_up

    warm_up()

__all__ = ["VLLM"]
