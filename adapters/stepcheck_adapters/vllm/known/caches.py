"""The defects that need a window, a state or a drafter's cache."""

from stepcheck_adapters.defects import defect
from stepcheck_adapters.patches import Patch, patching
from stepcheck_adapters.vllm.known.common import SCHEDULE, SCHEDULER, SINCE, STALLED, demanding
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario

_MAMBA = "vllm.v1.core.single_type_kv_cache_manager:MambaManager"


def _cached_states(config: Config) -> int:
    return sum(cache.kind is CacheKind.STATE for cache in config.caches if config.prefix_cache)


def _has_a_smaller_group(scenario: Scenario) -> bool:
    config = scenario.config
    sizes = [cache.block_size or config.block_size for cache in config.caches]
    return bool(_cached_states(config)) and len(set(sizes)) > 1


def _checkpoints_with_drafts(scenario: Scenario) -> bool:
    config = scenario.config
    return bool(config.options.get("checkpoint") and config.draft_tokens)


def _drafts_in_flight_span_a_block(scenario: Scenario) -> bool:
    config = scenario.config
    return (
        bool(_cached_states(config)) and config.overlap * config.draft_tokens >= config.block_size
    )


def _copies_on_write(config: Config) -> int:
    sizes = {cache.block_size or config.block_size for cache in config.caches}
    hits_within_a_block = config.options.get("match_unit") or len(sizes) > 1
    return len(config.caches) if hits_within_a_block and _cached_states(config) else 0


def _lookahead_in_windows(config: Config) -> int:
    if not any(cache.lookahead for cache in config.caches):
        return 0
    sizes = [cache.block_size or config.block_size for cache in config.caches if cache.span]
    return sum(-(-config.draft_tokens // size) for size in sizes)


def _padding_and_lookahead(config: Config) -> int:
    sizes = [cache.block_size or config.block_size for cache in config.caches if not cache.span]
    return sum(-(-2 * config.draft_tokens // size) for size in sizes)


_reserves_every_checkpoint = patching(
    Patch(f"{_MAMBA}._needs_internal_checkpoint", "and query_end >= prefill_end", "")
)
_splits_where_all_groups_meet = patching(
    Patch(
        f"{SCHEDULER}._mamba_block_aligned_split",
        "block_size = self.cache_config.block_size",
        "block_size = self.cache_config.mamba_block_size",
    )
)
_crosses_one_edge_at_most = patching(
    Patch(
        f"{SCHEDULER}._mamba_block_aligned_split",
        "return num_new_tokens",
        "return min(num_new_tokens, self.cache_config.mamba_block_size)",
    ),
    Patch(
        SCHEDULE,
        "and num_new_tokens == 1",
        "and num_new_tokens == 1 and not (self.need_mamba_block_aligned_split and "
        "self.num_spec_tokens >= self.cache_config.mamba_block_size)",
    ),
)
_pads_only_after_a_state = patching(
    Patch(
        SCHEDULE,
        "(scheduled_running_reqs or num_computed_tokens > 0)",
        "(scheduled_running_reqs and not self.has_mamba_layers or num_computed_tokens > 0)",
    )
)
_waits_before_it_preempts_itself = patching(
    Patch(
        SCHEDULE,
        "if not self._request_blocks_can_be_freed(preempted_req):",
        "if not self._request_blocks_can_be_freed(preempted_req) or (self.has_mamba_layers and "
        "len(self.running) == 1 and request.num_in_flight_tokens):",
    )
)
_waits_for_its_drafts = patching(
    Patch(
        SCHEDULE,
        "if self._needs_no_more_steps(request):",
        "if self._needs_no_more_steps(request) or (self.need_mamba_block_aligned_split and "
        "request.num_output_placeholders > self.cache_config.mamba_block_size):",
    )
)

KNOWN = (
    Known(
        "kv-integrity",
        "a prompt of one token is padded with drafts, which its state then includes",
        defect("vllm-0.35.0-padded-first-token-state"),
        lambda scenario: any(len(request.prompt) == 1 for request in scenario.requests),
        cure=_pads_only_after_a_state,
        releases=SINCE,
    ),
    Known(
        "kv-integrity",
        "a checkpoint that the scheduler did not plan is written over the running state",
        defect("vllm-0.35.0-checkpoint-over-running-state"),
        _checkpoints_with_drafts,
        cure=_reserves_every_checkpoint,
        releases=SINCE,
    ),
    Known(
        "progress",
        "start-up does not count the block that a hit within a state's block is copied to",
        defect("vllm-0.35.0-smallest-pool-hang"),
        lambda scenario: _copies_on_write(scenario.config) > 0,
        matching=STALLED,
        cure=demanding(_copies_on_write),
        releases=SINCE,
    ),
    Known(
        "progress",
        "start-up does not count the drafter's lookahead in a window",
        defect("vllm-0.35.0-smallest-pool-hang-eagle"),
        lambda scenario: _lookahead_in_windows(scenario.config) > 0,
        matching=STALLED,
        cure=demanding(_lookahead_in_windows, _padding_and_lookahead),
        releases=SINCE,
    ),
    Known(
        "progress",
        "a request preempts itself for want of the states that its batches in flight hold",
        defect("vllm-0.35.0-state-in-flight-livelock"),
        lambda scenario: bool(scenario.config.overlap and _cached_states(scenario.config)),
        matching=STALLED,
        cure=_waits_before_it_preempts_itself,
        releases=SINCE,
    ),
    Known(
        "prefix-reuse",
        "prompts are split at the smallest group's blocks, and not at those of the state",
        defect("vllm-0.35.0-smaller-group-loses-hits"),
        _has_a_smaller_group,
        cure=_splits_where_all_groups_meet,
        releases=SINCE,
    ),
    Known(
        "kv-integrity",
        "rejected drafts in flight take the scheduler a whole state block past the worker",
        defect("vllm-0.35.0-drafts-outrun-state-block"),
        _drafts_in_flight_span_a_block,
        cure=_waits_for_its_drafts,
        releases=SINCE,
    ),
    Known(
        "kv-integrity",
        "accepted drafts cross two edges of state blocks, and only the last state is saved",
        defect("vllm-0.35.0-drafts-skip-a-state-edge"),
        lambda scenario: scenario.config.draft_tokens >= scenario.config.block_size,
        cure=_crosses_one_edge_at_most,
        releases=SINCE,
    ),
)
