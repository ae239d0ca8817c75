"""lmdeploy's PyTorch engine, on a CPU.

See docs/how-to/engines/lmdeploy.md.
"""

import logging

from stepcheck_adapters.api_drift import importing
from stepcheck_adapters.offline import pin_to_loopback

pin_to_loopback()

with importing("lmdeploy", "0.18.0"):
    from stepcheck_adapters.lmdeploy.engine import LMDeploy

# It warns in every step in which a full cache keeps a request waiting.
logging.getLogger("lmdeploy").setLevel(logging.CRITICAL)

__all__ = ["LMDeploy"]
