"""vLLM's engine core, scheduler and KV cache manager, on a CPU. See docs/how-to/engines/vllm.md."""

import logging
import os
from importlib import import_module
from typing import TYPE_CHECKING

from stepcheck_adapters.api_drift import importing
from stepcheck_adapters.offline import pin_to_loopback
from stepcheck_adapters.vllm_platforms import leave_platforms_out

pin_to_loopback()
leave_platforms_out()
# Newer releases leave their logger alone until a server starts, so set both.
logging.getLogger("vllm").setLevel(os.environ.setdefault("VLLM_LOGGING_LEVEL", "CRITICAL"))

with importing("vllm", "0.35.0"):
    from stepcheck_adapters.vllm.engine import VLLM
    from stepcheck_adapters.vllm.plug_in import naming_the_platform
    from stepcheck_adapters.vllm.start_up import warm_up

    with naming_the_platform():
        warm_up()

if TYPE_CHECKING:
    from stepcheck_adapters.vllm.connectors.nixl import VLLMNixl
    from stepcheck_adapters.vllm.connectors.offload import VLLMOffload

__all__ = ["VLLM", "VLLMNixl", "VLLMOffload"]
_WITH_CONNECTORS = {"VLLMOffload": "offload", "VLLMNixl": "nixl"}


def __getattr__(name: str) -> type:
    """These load on first use, since they are slow to import and need a recent release."""
    if name not in _WITH_CONNECTORS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with importing("vllm", "0.35.0"):
        adapter: type = getattr(
            import_module(f"{__name__}.connectors.{_WITH_CONNECTORS[name]}"), name
        )
    return adapter
