"""DeepInfer's engine loop, C++ scheduler and block manager, on a CPU.

See docs/how-to/engines/deepinfer.md.
"""

from stepcheck_adapters.api_drift import importing
from stepcheck_adapters.deepinfer import stand_ins

with importing("deepinfer", "0.1.0"):
    stand_ins.install()
    from stepcheck_adapters.deepinfer.engine import DeepInfer

__all__ = ["DeepInfer"]
