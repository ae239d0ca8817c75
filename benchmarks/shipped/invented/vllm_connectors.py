"""Invented bugs in vLLM's offloading and its prefill apart from decode."""

from benchmarks.shipped.bug import VLLM_NIXL, VLLM_OFFLOAD, Before, Bug, instead, without
from benchmarks.shipped.vllm_code import (
    COPIER,
    NIXL,
    OFFLOADER,
    PULLER,
    SCHEDULE,
    SCHEDULER,
    SIMPLE,
    SIMPLE_COPIER,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="finished-request-s-store-is-not-awaited",
        host=VLLM_OFFLOAD,
        summary="A finished request's blocks are reused while they are being stored.",
        edits=(
            without(
                f"{OFFLOADER}.request_finished",
                "self._block_id_to_pending_jobs.setdefault(bid, set()).add(job_id)",
            ),
            Patch(
                f"{OFFLOADER}._update_connector_output",
                "if req_status.req.is_finished():",
                "if False:",
            ),
            Patch(f"{OFFLOADER}._track_store_job", "if req_status.req.is_finished():", "if False:"),
        ),
        witness=Scenario(
            Config(3, 1, 1, 3, 3, host_blocks=1),
            [
                ScriptedRequest("a", [10], 1),
                ScriptedRequest("b", [10, 11], 1),
                ScriptedRequest("c", [12], 1),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="failed-store-is-published",
        host=VLLM_OFFLOAD,
        summary="The chunks of a store that failed can be found.",
        edits=(instead(f"{OFFLOADER}._update_connector_output", "not job_status.failed", "True"),),
        witness=Scenario(
            Config(5, 2, 1, 5, 5, host_blocks=1),
            [ScriptedRequest("a", [1000], 4), ScriptedRequest("b", [1097], 2, arrives=2)],
            transfer_failures=[1],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="failed-load-is-not-reported",
        host=VLLM_OFFLOAD,
        summary="A load that failed is reported as one that has arrived.",
        edits=(without(f"{COPIER}.get_finished", "self._failed_recving.add(req_id)"),),
        witness=Scenario(
            Config(3, 1, 2, 2, 3, host_blocks=1),
            [ScriptedRequest("a", [10, 11], 1), ScriptedRequest("b", [10, 11], 1)],
            transfer_failures=[1],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="synchronous-load-is-not-awaited",
        host=VLLM_OFFLOAD,
        summary="The forward pass does not wait for a load that it needs.",
        edits=(without(f"{COPIER}.start_kv_transfers", "self.worker.wait(sync_job_ids)"),),
        witness=Scenario(
            Config(
                13,
                2,
                3,
                8,
                20,
                chunked_prefill=True,
                options={"long_prefill_token_threshold": 1, "sync_load_budget_bytes": 1048576},
                host_blocks=2,
            ),
            [
                ScriptedRequest("a", range(1000, 1019), 1),
                ScriptedRequest("b", [1097, 1098, 1099], 4, arrives=1),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="blocks-cached-before-they-arrive",
        host=VLLM_OFFLOAD,
        summary="The blocks of a load enter the prefix cache when it begins.",
        edits=(
            Patch(
                SCHEDULE,
                "delay_cache_blocks=load_kv_async",
                "delay_cache_blocks=canary.instead(load_kv_async, False)",
            ),
        ),
        witness=Scenario(
            Config(4, 1, 2, 2, 4, prefix_cache=True, host_blocks=1),
            [ScriptedRequest("a", [10, 11], 2), ScriptedRequest("b", [10, 11], 1)],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="store-overtakes-its-batch",
        host=VLLM_OFFLOAD,
        summary="The simple connector's store does not wait for the compute stream.",
        edits=(
            Patch(
                f"{SIMPLE_COPIER}.wait_for_save",
                "wait_event=self._store_compute_done",
                "wait_event=canary.instead(self._store_compute_done, None)",
            ),
        ),
        witness=Scenario(
            Config(
                1,
                1,
                3,
                2,
                5,
                chunked_prefill=True,
                prefix_cache=True,
                overlap=1,
                options={"connector": "simple"},
                encoder_budget=4,
                encoder_cache=4,
                host_blocks=2,
            ),
            [
                ScriptedRequest("a", [6] * 4, 1, media=[Item("B7", 0, 4)]),
                ScriptedRequest("b", range(1097, 1101), 1),
                ScriptedRequest("c", [6] * 4, 1, media=[Item("B7", 0, 4)]),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="host-block-evicted-under-a-load",
        host=VLLM_OFFLOAD,
        summary="The simple connector does not hold the host's blocks while it loads them.",
        edits=(
            without(
                f"{SIMPLE}.update_state_after_alloc",
                "self.cpu_block_pool.touch(cpu_blocks_to_touch)",
            ),
            Patch(f"{SIMPLE}._cleanup_load_request", "self.cpu_block_pool.free_blocks(", "list("),
        ),
        witness=Scenario(
            Config(
                8, 2, 2, 4, 8, prefix_cache=True, options={"connector": "simple"}, host_blocks=4
            ),
            [
                ScriptedRequest("a", [5, 5, 5], 1),
                ScriptedRequest("b", range(200, 207), 1, arrives=4),
                ScriptedRequest("c", [5, 5, 5], 1, arrives=8),
                ScriptedRequest("d", [400, 401, 402], 1, arrives=9),
                ScriptedRequest("e", [500, 501, 502], 1, arrives=9),
                ScriptedRequest("f", [600, 601, 602], 1, arrives=9),
                ScriptedRequest("g", [700, 701, 702], 1, arrives=9),
            ],
            transfer_delays=[0, 0, 25],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="prefiller-frees-before-the-pull",
        host=VLLM_NIXL,
        summary="A prefill instance frees a request's blocks as soon as it has finished.",
        edits=(
            Patch(
                f"{PULLER}.request_finished",
                "return delay_free_blocks, dict(",
                "return canary.instead(delay_free_blocks, False), dict(",
            ),
            Before(
                f"{SCHEDULER}._update_from_kv_xfer_finished",
                'logger.debug("Finished sending',
                "if req_id not in self.requests: continue",
            ),
        ),
        witness=Scenario(
            Config(3, 1, 1, 3, 3, ranks=2, prefill_ranks=1),
            [
                ScriptedRequest("a", [1000, 1001], 1, rank=1, prefill_rank=0),
                ScriptedRequest("b", [1097, 1098], 1, rank=1, prefill_rank=0),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="failed-pull-is-not-reported",
        host=VLLM_NIXL,
        summary="A pull that failed is reported as one that has arrived.",
        edits=(
            Patch(
                f"{NIXL}.get_transfer_results",
                "failed_recv_reqs.add(req_id)",
                "canary(True); done_recving.add(req_id)",
            ),
        ),
        witness=Scenario(
            Config(3, 1, 3, 1, 3, ranks=2, prefill_ranks=1),
            [ScriptedRequest("a", [1000], 1, rank=1)],
            transfer_failures=[2],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="lease-never-runs-out",
        host=VLLM_NIXL,
        summary="A prefill instance waits for ever for a decoder's notice.",
        edits=(instead(f"{NIXL}._reap_expired_send_leases", "now >= expires", "False"),),
        witness=Scenario(
            Config(2, 1, 1, 2, 2, ranks=2, prefill_ranks=1),
            [ScriptedRequest("a", [1000], 1, rank=1, prefill_rank=0)],
            transfer_delays=[0, 2],
        ),
        breaks="reclaim",
    ),
)
