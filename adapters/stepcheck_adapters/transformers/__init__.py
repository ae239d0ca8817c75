"""Continuous batching in Hugging Face transformers, on a CPU.

See docs/how-to/engines/transformers.md.
"""

import logging
import os

from stepcheck_adapters.api_drift import importing

with importing("transformers", "5.27.1"):
    from stepcheck_adapters.transformers.engine import Transformers

# It logs a traceback for each request that it refuses.
if "TRANSFORMERS_VERBOSITY" not in os.environ:
    logging.getLogger("ContinuousBatchingLogger").setLevel(logging.CRITICAL)

__all__ = ["Transformers"]
