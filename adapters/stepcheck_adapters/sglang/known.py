"""The defects of SGLang's scheduler. docs/reference/findings.md traces each to its cause."""

from typing import Any

from attrs import evolve
from sglang.srt.managers.scheduler_components import prefill_admission

from stepcheck_adapters.defects import defect, outgrows_the_pool
from stepcheck_adapters.patches import Patch, patching
from stepcheck_adapters.sglang.caches import window_room
from stepcheck_adapters.sglang.configs import PROMPT_MARGIN, ignores_eos
from stepcheck_adapters.sglang.media import runs
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config, Request
from stepcheck_spec.scenario import Scenario

_SENTINELS = 4
"""So many pad values spell an item's identity."""


def _pool(scenario: Scenario) -> int:
    return scenario.config.num_blocks * scenario.config.block_size


def _accepted(scenario: Scenario) -> list[Request]:
    """The requests that get past the front end."""
    limit = min(_pool(scenario), scenario.config.max_model_len)
    return [
        request
        for request in scenario.requests
        if len(request.prompt) + max(request.max_tokens, PROMPT_MARGIN) <= limit
    ]


def _fixed_lengths(scenario: Scenario) -> list[tuple[int, int]]:
    """The prompt and output lengths of those with `ignore_eos`."""
    fixed = [request for request in _accepted(scenario) if ignores_eos(request, scenario.config)]
    return [(len(request.prompt), request.max_tokens) for request in fixed]


def _prompt_leaves_a_page_at_most(scenario: Scenario) -> bool:
    """Once it has been rounded up to pages."""
    room = _pool(scenario) - 2 * scenario.config.block_size
    return any(len(request.prompt) > room for request in _accepted(scenario))


def _fixed_length_reaches_the_clip(scenario: Scenario) -> bool:
    page = scenario.config.block_size
    return any(
        -(-prompt // page) * page + output + page + 1 >= _pool(scenario)
        for prompt, output in _fixed_lengths(scenario)
    )


def _retracts_a_fixed_length_near_the_pool(scenario: Scenario) -> bool:
    config = scenario.config
    may_retract = (
        len(scenario.requests) > 1 and (config.priority or outgrows_the_pool(scenario))
    ) or (scenario.cache_resets and config.options.get("retract_on_reset"))
    return bool(may_retract) and any(
        output > 1 and prompt + output + 2 * config.block_size >= _pool(scenario)
        for prompt, output in _fixed_lengths(scenario)
    )


def _aborts_under_pressure(scenario: Scenario) -> bool:
    """SGLang finds its pool full well before it is. Priority preemption clears the flag."""
    config = scenario.config
    if config.priority and not config.options.get("disable_priority_preemption"):
        return False
    halved = evolve(scenario, config=evolve(config, num_blocks=-(-config.num_blocks // 2)))
    aborts = any(request.aborts is not None for request in scenario.requests)
    return aborts and outgrows_the_pool(halved)


def _outgrows_the_window_pool(scenario: Scenario) -> bool:
    room = window_room(scenario.config)
    return any(len(request.prompt) + request.max_tokens > room for request in _accepted(scenario))


def _has_states(scenario: Scenario) -> bool:
    return any(cache.kind is CacheKind.STATE for cache in scenario.config.caches)


def _has_a_short_run(scenario: Scenario) -> bool:
    items = [item for request in scenario.requests for item in request.media]
    return any(len(run) < _SENTINELS for item in items for run in runs(item))


def _aborts_a_clipped_request(scenario: Scenario) -> bool:
    aborted = [request for request in scenario.requests if request.aborts is not None]
    return _prompt_leaves_a_page_at_most(evolve(scenario, requests=aborted))


class _ReservesNoToken(Engine):
    def __init__(self, config: Config, executor: Executor) -> None:
        prefill_admission.IGNORE_EOS_RESERVE_TOKENS = 0
        super().__init__(config, executor)


class _RefusesWhatItCannotAdmit(Engine):
    _ranks: list[Any]

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        longest = (config.num_blocks - 2) * config.block_size
        for rank in self._ranks:
            rank.scheduler.max_req_input_len = min(rank.scheduler.max_req_input_len, longest)


class _RefusesWhatOutgrowsTheWindowPool(Engine):
    _ranks: list[Any]

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        for rank in self._ranks:
            rank.scheduler.max_req_len = min(rank.scheduler.max_req_len, window_room(config))


_rounds_up_the_prompt_alone = patching(
    Patch(
        f"{prefill_admission.__name__}:PrefillAdder._paged_input",
        "self._storage_tokens(prompt_tokens, prefix_tokens=0)",
        "(prompt_tokens if req.output_ids else "
        "self._storage_tokens(prompt_tokens, prefix_tokens=0))",
    )
)
_clears_the_flag = patching(
    Patch(
        "sglang.srt.managers.scheduler:Scheduler._abort_waiting",
        "self.request_retirer.abort(",
        "self.running_batch.batch_is_full = False; self.request_retirer.abort(",
    )
)
_GIVES_UP = "    if len(sorted_indices) <= 1 and not batch.check_decode_mem("
_retracts_the_last_one_too = patching(
    Patch(
        "sglang.srt.managers.schedule_batch:retract_decode",
        _GIVES_UP,
        "    if not batch.check_decode_mem(selected_indices=sorted_indices):\n"
        "        retracted_reqs.append(batch.reqs[sorted_indices.pop()])\n"
        "        _retract_victim(\n"
        "            retracted_reqs[-1], request_retirer=request_retirer, evict_for_req_count=0\n"
        f"        )\n{_GIVES_UP}",
    )
)
_caps_an_aborted_output = patching(
    Patch(
        "sglang.srt.managers.req:Req.update_finish_state",
        "self.to_finish = None",
        "self.to_finish = None; self.finished_len = "
        "min(len(self.output_ids), self.sampling_params.max_new_tokens)",
    )
)
_PREFILLS = "self._get_new_batch_prefill_raw("
_decodes_first_after_an_abort = patching(
    Patch(
        "sglang.srt.managers.scheduler:Scheduler.get_new_batch_prefill",
        _PREFILLS,
        f"(None, running_batch) if any(r.to_finish for r in running_batch.reqs) else {_PREFILLS}",
    )
)
_swaps_after_every_checkpoint = patching(
    Patch(
        "sglang.srt.managers.scheduler_components.batch_result_processor:"
        "SchedulerBatchResultProcessor._handle_finish_state_updated_req",
        "preserve_previous=True,",
        "preserve_previous=True, next_position=batch.req_to_token_pool"
        ".get_mamba_ping_pong_other_idx(batch.mamba_track_buffer_indices[i]) "
        "if lookahead and not known_mamba_boundary else None,",
    )
)
_RELEASES = "sglang>=1.0.1"

KNOWN = (
    Known(
        "progress",
        "with ignore_eos, admission asks for one token more than the clip of max_new_tokens leaves",
        defect("sglang-1.0.1-ignore-eos-admission-stall"),
        _fixed_length_reaches_the_clip,
        cure=_ReservesNoToken,
        releases=_RELEASES,
    ),
    Known(
        "progress",
        "with ignore_eos, a retracted request can cost a page more than when it was admitted",
        defect("sglang-1.0.1-ignore-eos-resume-stall"),
        _retracts_a_fixed_length_near_the_pool,
        cure=_rounds_up_the_prompt_alone,
        releases=_RELEASES,
    ),
    Known(
        "progress",
        "a prompt that leaves a page or less of the pool is accepted, and never admitted",
        defect("sglang-1.0.1-long-prompt-admission-stall"),
        _prompt_leaves_a_page_at_most,
        cure=_RefusesWhatItCannotAdmit,
        releases=_RELEASES,
    ),
    Known(
        "continuous-admission",
        "batch_is_full stays set after the waiting request that set it is aborted",
        defect("sglang-1.0.1-full-flag-outlives-abort"),
        _aborts_under_pressure,
        cure=_clears_the_flag,
        releases=_RELEASES,
    ),
    Known(
        "refusal",
        "a lone decode is aborted for want of the memory that a parked chunked prompt holds",
        defect("sglang-1.0.1-parked-chunk-aborts-a-decode"),
        lambda scenario: scenario.config.chunked_prefill and outgrows_the_pool(scenario),
        cure=_retracts_the_last_one_too,
        releases=_RELEASES,
    ),
    Known(
        "progress",
        "a request that the window's pool cannot hold is accepted, and then waits for ever",
        defect("sglang-1.0.1-window-pool-admission-stall"),
        _outgrows_the_window_pool,
        matching="passed without a row",  # The cure would hide any bug that such a request meets.
        cure=_RefusesWhatOutgrowsTheWindowPool,
        releases=_RELEASES,
    ),
    Known(
        "prefix-reuse",
        "with Mamba states, a prompt that is sent again may find no checkpoint before its end",
        defect("sglang-1.0.1-resent-prompt-misses-its-state"),
        _has_states,
        releases=_RELEASES,
    ),
    Known(
        "prefix-reuse",
        "an item of under four positions in a row puts its whole prompt in a namespace of its own",
        defect("sglang-1.0.1-short-item-splits-the-namespace"),
        _has_a_short_run,
        releases=_RELEASES,
    ),
    Known(
        "output",
        "a request with max_new_tokens 0 that is aborted in flight reports a dummy token",
        defect("sglang-1.0.1-abort-reports-a-dummy-token"),
        _aborts_a_clipped_request,
        cure=_caps_an_aborted_output,
        releases=_RELEASES,
    ),
    Known(
        "reclaim",
        "an aborted request keeps its memory until its next decode, which prefills put off",
        defect("sglang-1.0.1-abort-waits-for-prefills"),
        matching="after its abort",
        cure=_decodes_first_after_an_abort,
        releases=_RELEASES,
    ),
    Known(
        "kv-integrity",
        "after a checkpoint in a first decode, the next is written over it as the request stops",
        defect("sglang-1.0.1-checkpoint-slot-reused"),
        lambda scenario: bool(scenario.config.overlap) and _has_states(scenario),
        cure=_swaps_after_every_checkpoint,
        releases=_RELEASES,
    ),
)
