"""Bugs of vLLM within plain full attention."""

from benchmarks.shipped.bug import VLLM, Before, Bug
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Pause, Scenario, ScriptedRequest

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_SCHEDULE = f"{_SCHEDULER}.schedule"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_ALLOCATE = f"{_MANAGER}.allocate_slots"
_CORE = "vllm.v1.engine.core:EngineCore"
_RANK = "vllm.v1.engine.core:DPEngineCoreProc"
_IS_SURE_TO_END = "self._needs_no_more_steps(request)"

BUGS = (
    Bug(
        name="evicted-block-keeps-its-entry",
        host=VLLM,
        upstream="vllm#4764",
        summary="A block that is evicted stays in the prefix cache under its old hash.",
        edits=(
            Before(
                "vllm.v1.core.block_pool:BlockPool.get_new_blocks",
                "if block.block_hash is not None:",
                "if canary(block.block_hash is not None): block.reset_hash()",
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 3, 6, prefix_cache=True),
            [
                ScriptedRequest("a", [5] * 3, 1),
                ScriptedRequest("b", [8] * 5, 1, arrives=2),
                ScriptedRequest("c", [5] * 3, 1, arrives=4),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="spare-block-past-the-model-length",
        host=VLLM,
        upstream="vllm#10730",
        summary="The block that is allocated in advance may be one more than max_model_len needs.",
        edits=(
            Before(
                _ALLOCATE,
                "new_blocks = self.coordinator.allocate_new_blocks(",
                """
                size = self.coordinator.single_type_managers[0].block_size
                is_last = cdiv(num_tokens_need_slot, size) == cdiv(self.max_model_len, size)
                if canary(is_last and 0 < num_blocks_to_allocate < available_blocks):
                    num_tokens_need_slot += size
                """,
            ),
        ),
        witness=Scenario(Config(8, 2, 2, 6, 6), [ScriptedRequest("a", [5] * 4, 2)]),
        breaks="table-width",
    ),
    Bug(
        name="empty-plan-loses-finished-ids",
        host=VLLM,
        upstream="vllm#22543",
        summary=(
            "With a batch queue, a plan without tokens never tells the worker who has finished."
        ),
        edits=(
            Before(
                f"{_CORE}.step_with_batch_queue",
                "exec_future = self.model_executor.execute_model(",
                """
                plan = scheduler_output
                if canary(plan.finished_req_ids and not plan.total_num_scheduled_tokens):
                    plan.finished_req_ids = set()
                """,
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, overlap=1),
            [ScriptedRequest("a", [5], 2), ScriptedRequest("b", [6], 1, arrives=8)],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="victim-stays-in-the-plan",
        host=VLLM,
        upstream="vllm#23713",
        summary="A request that is preempted after it was scheduled keeps its row.",
        edits=(
            Patch(
                _SCHEDULE,
                "preempted_req in scheduled_running_reqs",
                "canary.instead(preempted_req in scheduled_running_reqs, False)",
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, priority=True),
            [ScriptedRequest("a", [5], 7, priority=1), ScriptedRequest("b", [6] * 3, 5, arrives=1)],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="row-past-max-tokens",
        host=VLLM,
        upstream="vllm#27922",
        summary="Async scheduling runs a request whose results in flight are sure to end it.",
        edits=(Patch(_SCHEDULE, _IS_SURE_TO_END, f"canary.instead({_IS_SURE_TO_END}, False)"),),
        witness=Scenario(Config(8, 2, 2, 4, 8, overlap=1), [ScriptedRequest("a", [5], 2)]),
        breaks="no-needless-row",
    ),
    Bug(
        name="victim-s-drafts-stay-in-the-plan",
        host=VLLM,
        upstream="vllm#28558",
        summary=(
            "A request that is preempted after it was scheduled loses its row, but not its drafts."
        ),
        edits=(
            Patch(
                _SCHEDULE,
                "scheduled_spec_decode_tokens.pop(preempted_req_id, None)",
                "canary(preempted_req_id in scheduled_spec_decode_tokens)",
            ),
        ),
        witness=Scenario(
            Config(12, 2, 2, 6, 12, priority=True, draft_tokens=1),
            [
                ScriptedRequest("a", [5], 10, priority=1),
                ScriptedRequest("b", [6] * 3, 8, arrives=1),
            ],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="tied-requests-cannot-be-ordered",
        host=VLLM,
        upstream="vllm#29747",
        summary=(
            "The priority queue raises for two requests with one priority and one arrival time."
        ),
        edits=(
            Before(
                "vllm.v1.request:Request.__lt__",
                "if self.priority != other.priority:",
                """
                ours, theirs = ((each.priority, each.arrival_time) for each in (self, other))
                if canary(ours == theirs):
                    return NotImplemented
                """,
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, priority=True, options={"arrival_ties": True}),
            [ScriptedRequest("a", [5], 1), ScriptedRequest("b", [6], 1)],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="abort-waits-for-the-output",
        host=VLLM,
        upstream="vllm#29906",
        summary=(
            "An abort that comes during a forward pass is handled only after that pass's output."
        ),
        edits=(
            Patch(f"{_CORE}._wait_for_output", "self._handle_inputs_while_waiting(future)", "pass"),
            Patch(
                f"{_CORE}._process_aborts_queue",
                "self.abort_requests(request_ids)",
                "canary(self.scheduler.requests.keys() & request_ids)",
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, options={"abort_during_forward": True}),
            [ScriptedRequest("a", [5], 5, aborts=2)],
        ),
        breaks="no-token-after-abort",
    ),
    Bug(
        name="only-the-first-chunk-must-fit",
        host=VLLM,
        upstream="vllm#37307",
        summary="A prompt that cannot fit is admitted, preempted and prefilled again and again.",
        edits=(
            Before(
                _ALLOCATE,
                "if full_sequence_shortfall > 0 and",
                "full_sequence_shortfall = canary.instead(max(full_sequence_shortfall, 0), 0)",
            ),
        ),
        witness=Scenario(
            Config(4, 2, 2, 5, 10, chunked_prefill=True),
            [ScriptedRequest("a", [5], 8), ScriptedRequest("b", range(10, 19), 1, arrives=1)],
        ),
        breaks=None,
    ),
    Bug(
        name="rank-pauses-on-its-own",
        host=VLLM,
        upstream="vllm#39366",
        summary=(
            "An idle rank reports a pause at once, although a wave that will wake it is under way."
        ),
        edits=(
            Before(
                f"{_RANK}._pause_complete",
                "self.pending_pause = True",
                "return not self.has_work()",
            ),
            Before(
                f"{_RANK}._handle_client_request",
                "if self.ignore_start_dp_wave:",
                """
                is_asleep = request[0] >= self.current_wave and not self.engines_running
                canary(is_asleep and request[1] != self.engine_index and self.is_scheduler_paused())
                """,
            ),
            Before(
                f"{_RANK}.resume_scheduler",
                "if self.pending_pause or",
                """
                super().resume_scheduler()
                if self.scheduler.has_unfinished_requests() and not self.engines_running:
                    self.engines_running = True
                    wave = EngineCoreOutputs(start_wave=self.current_wave)
                    self.output_queue.put_nowait((-1, wave))
                return
                """,
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, ranks=2, options={"wave_message_delay": 1}),
            [ScriptedRequest("a", [5], 3, arrives=1)],
            pauses=[Pause(1)],
        ),
        breaks="pause",
    ),
    Bug(
        name="result-in-flight-outlives-a-preemption",
        host=VLLM,
        upstream="vllm#48245",
        summary=(
            "The result of a preempted request is booked against its counts after they were reset."
        ),
        edits=(
            Before(
                f"{_SCHEDULER}._preempt_request",
                "request.num_output_placeholders = 0",
                "awaited = request.num_output_placeholders, request.num_output_placeholder_steps",
            ),
            Before(
                f"{_SCHEDULER}._preempt_request",
                "request.num_preemptions += 1",
                """
                if canary(request.num_stale_output_tokens and not drop_stale_output):
                    request.num_stale_output_tokens = 0
                    request.num_output_placeholders, request.num_output_placeholder_steps = awaited
                """,
            ),
        ),
        witness=Scenario(
            Config(
                6,
                2,
                2,
                6,
                12,
                chunked_prefill=True,
                overlap=2,
                draft_tokens=1,
                options={"scheduler_reserve_full_isl": False},
            ),
            [ScriptedRequest("a", [5] * 2, 9), ScriptedRequest("b", [6] * 3, 8)],
        ),
        breaks="output",
    ),
    Bug(
        name="each-retry-counts-as-a-query",
        host=VLLM,
        upstream="vllm#48860",
        summary="A waiting request's lookup is counted in every step in which it does not fit.",
        edits=(
            Before(
                _SCHEDULE,
                "# NOTE: we need to untouch",
                """
                if canary(self.cache_config.enable_prefix_caching):
                    hits = num_new_local_computed_tokens
                    self.kv_cache_manager.record_prefix_cache_stats(request, hits)
                """,
            ),
        ),
        witness=Scenario(
            Config(16, 2, 2, 4, 8, prefix_cache=True),
            [ScriptedRequest("a", [5] * 5, 3), ScriptedRequest("b", [6] * 5, 1)],
        ),
        breaks="true-counters",
    ),
    Bug(
        name="padding-up-to-the-model-length",
        host=VLLM,
        upstream="vllm#53962",
        summary=(
            "A row is padded with drafts up to max_model_len, and the next has fewer than no "
            "tokens."
        ),
        edits=(
            Patch(_SCHEDULE, "+ self.num_sampled_tokens_per_step", "+ 0"),
            Before(
                _SCHEDULE,
                "pad_spec_decode = True",
                "canary(num_computed_tokens + padded_num_tokens == self.max_model_len)",
            ),
            Patch(
                f"{_SCHEDULER}._reserve_prefill_lookahead",
                "max(num_new_tokens, 0)",
                "num_new_tokens",
            ),
        ),
        witness=Scenario(
            Config(16, 2, 2, 8, 7, prefix_cache=True, overlap=1, draft_tokens=2),
            [ScriptedRequest("a", [5] * 5, 1), ScriptedRequest("b", [5] * 5, 2, arrives=4)],
        ),
        breaks="batch-shape",
    ),
    Bug(
        name="null-block-counts-as-room",
        host=VLLM,
        upstream="vllm 0.28.0 to 0.29.0",
        summary=(
            "Start-up accepts a pool that holds max_model_len only if the null block is counted."
        ),
        edits=(
            Before(
                "vllm.v1.core.kv_cache_planning:get_kv_cache_configs",
                "if vllm_config.model_config.original_max_model_len",
                """
                check_memory, cache = available_memory, vllm_config.cache_config
                usable = (cache.num_gpu_blocks_override - 1) * cache.block_size
                canary(0 < vllm_config.model_config.max_model_len - usable <= cache.block_size)
                """,
            ),
        ),
        witness=Scenario(Config(8, 2, 2, 3, 8), [ScriptedRequest("a", [5] * 7, 1)]),
        breaks="progress",
    ),
    Bug(
        name="own-victim-ends-the-pass",
        host=VLLM,
        upstream="vllm 0.32.0 to 0.33.0",
        summary=(
            "A request that preempts itself keeps the more urgent ones behind it out of the step."
        ),
        edits=(
            Patch(
                _SCHEDULE,
                "request.status == RequestStatus.PREEMPTED",
                "request.status == RequestStatus.PREEMPTED "
                "and canary.instead(req_index < len(self.running), False)",
            ),
        ),
        witness=Scenario(
            Config(16, 3, 4, 3, 12, priority=True),
            [
                ScriptedRequest("a", [5], 4),
                ScriptedRequest("b", [6] * 3, 5, priority=1),
                ScriptedRequest("c", [7], 4, arrives=1),
            ],
        ),
        breaks="no-skipped-request",
    ),
    Bug(
        name="threshold-without-chunking",
        host=VLLM,
        upstream="vllm 0.33.0 to 0.34.0",
        summary="The long-prefill threshold splits a prompt although chunked prefill is off.",
        edits=(
            Patch(_SCHEDULE, "self.scheduler_config.enable_chunked_prefill and num_", "num_"),
            Before(
                _SCHEDULE,
                "# chunked prefill has to be enabled",
                """
                is_split = num_new_tokens < request.num_tokens - num_computed_tokens
                canary(is_split and not self.scheduler_config.enable_chunked_prefill)
                """,
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, options={"long_prefill_token_threshold": 2}),
            [ScriptedRequest("a", [5] * 3, 1), ScriptedRequest("b", [6], 1)],
        ),
        breaks="batch-shape",
    ),
)
