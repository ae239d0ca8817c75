"""Bugs in vLLM's offloading and its prefill apart from decode."""

from benchmarks.shipped.bug import VLLM_NIXL, VLLM_OFFLOAD, Before, Bug, instead, without
from benchmarks.shipped.vllm_code import (
    OFFLOADER,
    PULL,
    SCHEDULER,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="blocks-freed-under-a-running-batch",
        host=VLLM_NIXL,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="With overlap, a load may fill blocks that a batch in flight still writes.",
        edits=(
            instead(
                f"{SCHEDULER}._request_blocks_can_be_freed",
                "request.last_sched_seq <= self.processed_step_seq",
                "True",
            ),
        ),
        witness=Scenario(
            Config(
                6,
                5,
                3,
                10,
                11,
                chunked_prefill=True,
                prefix_cache=True,
                overlap=1,
                ranks=2,
                options={"long_prefill_token_threshold": 3},
                stop_tokens=[4],
                prefill_ranks=1,
            ),
            [
                ScriptedRequest("r02", [18403, 18404, 18405], 3, rank=1, prefill_rank=0),
                ScriptedRequest("r04", range(18403, 18409), 1, rank=1, prefill_rank=0),
                ScriptedRequest(
                    "r05",
                    [18403, 18404, 18405, 18403, 18404, 18405, 18406],
                    1,
                    rank=1,
                    prefill_rank=0,
                ),
                ScriptedRequest("r09", range(18403, 18410), 1, rank=1, prefill_rank=0),
                ScriptedRequest("r10", range(18403, 18410), 2, rank=1, prefill_rank=0),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="abort-frees-blocks-under-a-load",
        host=VLLM_NIXL,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="An abort frees the blocks into which a load is still writing.",
        edits=(
            Patch(
                f"{SCHEDULER}.finish_requests",
                "delay_free_blocks=delay_free_blocks)",
                "delay_free_blocks=canary.instead(delay_free_blocks, False))",
            ),
            Patch(f"{SCHEDULER}.finish_requests", "if delay_free_blocks:", "if False:"),
            Before(
                f"{SCHEDULER}._update_from_kv_xfer_finished",
                'logger.debug("Finished recving',
                "if req_id not in self.requests: continue",
            ),
        ),
        witness=Scenario(
            Config(5, 1, 1, 5, 5, ranks=2, options={"both_at_once": True}, prefill_ranks=1),
            [
                ScriptedRequest("a", [1000, 1001], 1, rank=1, prefill_rank=0, aborts=1),
                ScriptedRequest("b", [1097], 4, rank=1, arrives=1),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="victim-s-store-is-not-awaited",
        host=VLLM_OFFLOAD,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A preempted request's blocks are reused while they are being stored.",
        edits=(
            without(
                f"{OFFLOADER}._build_connector_meta",
                "self._current_batch_jobs_to_flush.update(jobs_to_flush)",
            ),
        ),
        witness=Scenario(
            Config(3, 2, 1, 4, 4, chunked_prefill=True, draft_tokens=1, host_blocks=2),
            [ScriptedRequest("a", [1000], 2), ScriptedRequest("b", [1097, 1098, 1099], 1)],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="host-outlives-a-reset",
        host=VLLM_OFFLOAD,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A reset leaves the offloaded KV where it is.",
        edits=(without(f"{OFFLOADER}.reset_cache", "self._reset_cache()"),),
        witness=Scenario(
            Config(3, 1, 2, 2, 3, host_blocks=1),
            [ScriptedRequest("a", [10, 11], 1), ScriptedRequest("b", [10, 11], 1)],
            cache_resets=[1],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="pull-ignores-the-lease",
        host=VLLM_NIXL,
        upstream="vllm 0.27.1 to 0.35.0",
        summary=(
            "A decoder pulls a prefill instance's blocks without asking if their lease has run out."
        ),
        edits=(
            Patch(
                f"{PULL}._is_remote_read_expired",
                "return time.perf_counter() + self._lease_safety_margin >= deadline",
                "return canary(time.perf_counter() + self._lease_safety_margin >= "
                "deadline) and False",
            ),
        ),
        witness=Scenario(
            Config(4, 2, 2, 2, 4, ranks=2, options={"kv_lease_duration": 12}, prefill_ranks=1),
            [
                ScriptedRequest("a", [100, 101, 102], 1, rank=1, prefill_rank=0),
                ScriptedRequest("b", [200, 201, 202], 1, rank=1, prefill_rank=0, arrives=1),
            ],
            transfer_delays=[20],
        ),
        breaks="kv-integrity",
    ),
)
