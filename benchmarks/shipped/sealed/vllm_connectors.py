"""Bugs in vLLM's offloading and its prefill apart from decode.

Sealed: do not read or run these while tuning the search.
"""

from benchmarks.shipped.bug import VLLM_NIXL, VLLM_OFFLOAD, Bug, instead
from benchmarks.shipped.vllm_code import (
    NIXL,
    SCHEDULE,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="loads-take-the-blocks-of-prefills",
        host=VLLM_OFFLOAD,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A load is admitted with no regard to what the loads before it will still need.",
        edits=(instead(SCHEDULE, "self._inflight_prefill_reserved_blocks()", "0"),),
        witness=Scenario(
            Config(
                1,
                1,
                1,
                4,
                4,
                chunked_prefill=True,
                prefix_cache=True,
                priority=True,
                options={
                    "scheduler_reserve_full_isl": False,
                    "connector": "simple",
                    "lazy_offload": True,
                },
                host_blocks=2,
            ),
            [
                ScriptedRequest("a", [10, 11, 12], 1),
                ScriptedRequest("b", [10, 11, 12], 1),
                ScriptedRequest("c", [10, 11], 1, priority=-1),
                ScriptedRequest("d", [13, 14, 15], 1, priority=-1),
            ],
        ),
        breaks="progress",
    ),
    Bug(
        name="read-after-the-lease-is-trusted",
        host=VLLM_NIXL,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="A pull counts as good although the blocks' lease ran out before it ended.",
        edits=(
            Patch(
                f"{NIXL}.get_transfer_results",
                "failed_recv_reqs |= self._get_lease_lapsed_recvs(",
                "canary(self._get_lease_lapsed_recvs(done_recving - failed_recv_reqs)); (",
            ),
        ),
        witness=Scenario(
            Config(2, 1, 2, 1, 2, ranks=2, prefill_ranks=1),
            [ScriptedRequest("a", [1000], 1, rank=1, prefill_rank=0, aborts=2)],
            transfer_delays=[0, 0, 23],
        ),
        breaks=None,
    ),
)
