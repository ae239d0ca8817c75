"""The defects that need only full attention."""

from stepcheck_adapters.defects import defect, outgrows_the_pool
from stepcheck_adapters.patches import Patch, patching
from stepcheck_adapters.vllm.known.common import SCHEDULE, SCHEDULER, STALLED, demanding
from stepcheck_spec.profile import Known
from stepcheck_spec.scenario import Scenario


def _preempts_by_priority_with_a_cache(scenario: Scenario) -> bool:
    return (
        scenario.config.priority
        and scenario.config.prefix_cache
        and (bool(scenario.config.caches) or outgrows_the_pool(scenario))
    )


def _threshold_cuts_padding(scenario: Scenario) -> bool:
    config = scenario.config
    return bool(0 < config.options.get("long_prefill_token_threshold", 0) <= config.draft_tokens)


def _padding_exceeds_the_budget(scenario: Scenario) -> bool:
    return scenario.config.max_batch_tokens <= scenario.config.draft_tokens


def _drafts_in_flight(scenario: Scenario) -> bool:
    return scenario.config.overlap > 0 and scenario.config.draft_tokens > 0


def _second_eos_in_process(scenario: Scenario) -> bool:
    config = scenario.config
    return len(config.stop_tokens) > 1 and not config.options.get("multiprocessing", True)


def _model_is_longer_than_the_pool(scenario: Scenario) -> bool:
    config = scenario.config
    return config.max_model_len > config.num_blocks * config.block_size


_WITHDRAWS_A_CHUNK = "req_to_new_blocks.pop(preempted_req_id)"
_PADS = "and num_new_tokens == 1"
_CAPS_AT_THE_MODEL_LENGTH = "- self.num_sampled_tokens_per_step,\n            )"

_uncaches_a_withdrawn_chunk = patching(
    Patch(
        SCHEDULE,
        _WITHDRAWS_A_CHUNK,
        f"{_WITHDRAWS_A_CHUNK}; self.kv_cache_manager.evict_blocks({{block.block_id "
        "for manager in self.kv_cache_manager.coordinator.single_type_managers "
        "for block in manager.req_to_blocks[preempted_req_id]"
        "[preempted_req.num_computed_tokens // manager.block_size:]})",
    )
)
_pads_within_the_threshold = patching(
    Patch(
        SCHEDULE,
        _PADS,
        f"{_PADS} and not "
        "0 < self.scheduler_config.long_prefill_token_threshold <= self.num_spec_tokens",
    )
)
_pads_within_the_budget = patching(
    Patch(SCHEDULE, _PADS, f"{_PADS} and self.num_spec_tokens < self.max_num_scheduled_tokens")
)
_schedules_no_less_than_nothing = patching(
    Patch(
        SCHEDULE,
        _CAPS_AT_THE_MODEL_LENGTH,
        f"{_CAPS_AT_THE_MODEL_LENGTH}; num_new_tokens = max(num_new_tokens, 0)",
    )
)
_updates_the_set_too = patching(
    Patch(
        "vllm.sampling_params:SamplingParams.update_from_generation_config",
        "self.stop_token_ids = list(eos_ids)",
        "self.stop_token_ids = list(eos_ids); self._stop_token_ids_set = frozenset(eos_ids)",
    )
)

_breaks_ties_as_the_queue_does = patching(
    Patch(SCHEDULE, "(r.priority, r.arrival_time)", "(r.priority, r.arrival_time, r.request_id)")
)
_passes_a_request_over_only_once = patching(
    Patch(
        f"{SCHEDULER}._reorder_waiting_by_cached_prefix",
        "order = sorted(slots, key=lambda i: (-cached[i], i))",
        "order = sorted(slots, key=lambda i: (getattr(head[i], 'seen', 0) or -cached[i], i)); "
        "[setattr(head[i], 'seen', float('-inf')) for i in slots]",
    )
)
_wakes_every_rank = patching(
    Patch(
        "vllm.v1.engine.core:DPEngineCoreProc._handle_client_request",
        "exclude_eng_index != self.engine_index",
        "True",
    )
)
_REMOVES, _GIVES_UP = "self.running.remove(preempted_req)", "# Cannot schedule this request."
_goes_on_behind_a_victim = patching(
    Patch(
        SCHEDULE,
        _REMOVES,
        "req_index -= preempted_req not in scheduled_running_reqs "
        f"and self.running.index(preempted_req) < req_index; {_REMOVES}",
    ),
    Patch(SCHEDULE, _GIVES_UP, "if request not in self.running: continue"),
)
_chunks_only_if_asked = patching(
    Patch(
        "vllm.config.scheduler:SchedulerConfig.verify_max_model_len",
        "return self",
        "self.long_prefill_token_threshold *= self.enable_chunked_prefill; return self",
    )
)


_THRESHOLD_CUTS_PADDING = "the long-prefill threshold cuts a row that was padded with drafts"

KNOWN = (
    # Releases cut a lone request's chunks differently, so no one scenario shows this on all.
    *(
        Known(
            "kv-integrity",
            "a chunk that is preempted in the step that scheduled it stays in the prefix cache",
            defect(f"vllm-{shown_on}-unwritten-prefix-hit"),
            _preempts_by_priority_with_a_cache,
            cure=_uncaches_a_withdrawn_chunk,
            releases=releases,
        )
        for shown_on, releases in (("0.35.0", "vllm>0.27.1"), ("0.27.1", "vllm>=0.27.1,<0.35"))
    ),
    Known(
        "no-crash",
        _THRESHOLD_CUTS_PADDING,
        defect("vllm-0.35.0-draft-padding-assertion"),
        _threshold_cuts_padding,
        cure=_pads_within_the_threshold,
        releases="vllm>=0.29",
    ),
    Known(
        "batch-shape",
        _THRESHOLD_CUTS_PADDING,
        defect("vllm-0.27.1-draft-padding-cut"),
        _threshold_cuts_padding,
        cure=_pads_within_the_threshold,
        releases="vllm>=0.27.1,<0.29",
    ),
    Known(
        "progress",
        "a row that is padded with drafts exceeds the whole budget",
        defect("vllm-0.35.0-draft-padding-stall"),
        _padding_exceeds_the_budget,
        cure=_pads_within_the_budget,
        releases="vllm>=0.30",
    ),
    Known(
        "output",
        "without multiprocessing, only the first of a model's end-of-sequence tokens stops it",
        defect("vllm-0.35.0-second-eos-ignored"),
        _second_eos_in_process,
        cure=_updates_the_set_too,
        releases="vllm>=0.35",
    ),
    Known(
        "progress",
        "two requests with one priority and one arrival time preempt each other for ever",
        defect("vllm-0.35.0-tied-priorities-livelock"),
        lambda scenario: scenario.config.priority and "arrival_ties" in scenario.config.options,
        matching=STALLED,
        cure=_breaks_ties_as_the_queue_does,
        releases="vllm>=0.27.1",
    ),
    Known(
        "bounded-wait",
        "cache-aware admission passes over a request with no cached prefix without end",
        defect("vllm-0.35.0-cold-request-starves"),
        lambda scenario: bool(scenario.config.options.get("cache_aware_admission_window")),
        matching="later requests started",
        cure=_passes_a_request_over_only_once,
        releases="vllm>=0.34",
    ),
    Known(
        "batch-shape",
        "a row that is padded up to max_model_len is followed by one of -1 tokens",
        defect("vllm-0.27.1-negative-token-count"),
        _drafts_in_flight,
        cure=_schedules_no_less_than_nothing,
        releases="vllm==0.27.1",
    ),
    Known(
        "batch-shape",
        "the long-prefill threshold splits prompts although chunked prefill is off",
        defect("vllm-0.27.1-threshold-without-chunking"),
        lambda scenario: not scenario.config.chunked_prefill,
        cure=_chunks_only_if_asked,
        releases="vllm>=0.27.1,<0.34",
    ),
    Known(
        "progress",
        "start-up counts the null block, and so accepts a pool that cannot hold max_model_len",
        defect("vllm-0.27.1-null-block-stall"),
        _model_is_longer_than_the_pool,
        matching=STALLED,
        cure=demanding(lambda config: 1),
        releases="vllm>=0.27.1,<0.29",
    ),
    Known(
        "dp-lockstep",
        "a wave's first request is aborted at once, and all ranks are woken but its own",
        defect("vllm-0.27.1-wave-without-its-rank"),
        lambda scenario: scenario.config.ranks > 1,
        cure=_wakes_every_rank,
        releases="vllm>=0.27.1,<0.33",
    ),
    Known(
        "no-skipped-request",
        "a preemption by priority keeps a request behind the victim out of the step",
        defect("vllm-0.27.1-preemption-skips-a-request"),
        lambda scenario: scenario.config.priority,
        cure=_goes_on_behind_a_victim,
        releases="vllm==0.27.1",
    ),
)
