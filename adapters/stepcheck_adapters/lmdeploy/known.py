"""The defects of lmdeploy's PyTorch engine.

docs/reference/findings.md traces each to its cause.
"""

from stepcheck_adapters.defects import defect
from stepcheck_adapters.patches import Patch, patching
from stepcheck_spec.profile import Known

_ENGINE = "lmdeploy.pytorch.engine"
_JOIN_THE_DECODES = f"{_ENGINE}.inputs_maker:InputsMakerAsync.update_running_seqs"
_FIRST_CHUNK = "result.inputs.is_first_chunk = True"
_DROP_THOSE_THAT_LEFT = (
    "result.delta, maker.running_seqs, _ = maker.create_model_inputs_delta_valid_only()"
)
_RELEASES = "lmdeploy>=0.18.0"

KNOWN = (
    Known(
        "no-crash",
        "a request that is aborted between chunks joins the decodes, though not in the agent",
        defect("lmdeploy-0.18.0-abort-between-chunks"),
        cure=patching(
            Patch(
                _JOIN_THE_DECODES,
                "self.long_context_chunker.enabled() and not is_decoding and inputs.is_chunk",
                "not is_decoding and inputs.is_chunk and not inputs.is_last_chunk",
            )
        ),
        releases=_RELEASES,
    ),
    Known(
        "batch-shape",
        "a request with no room for a token joins the decodes in the agent alone",
        defect("lmdeploy-0.18.0-no-room-for-a-token"),
        cure=patching(
            Patch(
                _JOIN_THE_DECODES,
                "seq.sampling_param.max_new_tokens > 0",
                "inputs.logits_indices is None",
            )
        ),
        releases=_RELEASES,
    ),
    Known(
        "kv-integrity",
        "sleep discards the KV cache, and keeps the prefix cache that points into it",
        defect("lmdeploy-0.18.0-prefix-hit-after-sleep"),
        cure=patching(
            Patch(
                f"{_ENGINE}.engine:Engine._cancel_and_end_all_sessions",
                "logger.info(",
                "self.scheduler.block_trie.evict(self.cache_config.num_gpu_blocks); logger.info(",
            )
        ),
        releases=_RELEASES,
    ),
    Known(
        "kv-integrity",
        "a preempted request that kept its blocks appends a prefix hit to them",
        defect("lmdeploy-0.18.0-second-match-after-preemption"),
        cure=patching(
            Patch(
                "lmdeploy.pytorch.paging.prefill_scheduler:"
                "_PrefillAdmissionAttempt._has_private_local_tail",
                "return False",
                "return self.seq.num_blocks > 0",
            )
        ),
        releases=_RELEASES,
    ),
    Known(
        "cache-capacity",
        "the last decode to be preempted stays among the decodes while it recomputes in chunks",
        defect("lmdeploy-0.18.0-decode-while-recomputing"),
        cure=patching(
            Patch(
                f"{_ENGINE}.inputs_maker:_ForwardInputsTask._schedule_prefill",
                _FIRST_CHUNK,
                f"{_FIRST_CHUNK}; {_DROP_THOSE_THAT_LEFT}",
            )
        ),
        releases=_RELEASES,
    ),
)
