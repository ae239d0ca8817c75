"""SGLang's scheduler, event loops and radix cache, on a CPU. See docs/how-to/engines/sglang.md."""

import logging
import os
import warnings

from stepcheck_adapters.api_drift import importing
from stepcheck_adapters.offline import pin_to_loopback
from stepcheck_adapters.sglang.absent import standing_in

pin_to_loopback()
os.environ["SGLANG_USE_CPU_ENGINE"] = "1"
os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = f"{__name__}.model"
for _self_check in (
    "SGLANG_CHECK_KV_PAGE_INVARIANTS",
    "SGLANG_ENABLE_RUNNING_REQS_CHECK",
    "SGLANG_ENABLE_TREE_CACHE_SANITY_CHECK",
):
    os.environ.setdefault(_self_check, "1")
logging.getLogger("sglang").setLevel(logging.CRITICAL)

with importing("sglang", "1.0.1"), standing_in(), warnings.catch_warnings(action="ignore"):
    from stepcheck_adapters.sglang.engine import SGLang, warm_up

    warm_up()

__all__ = ["SGLang"]
