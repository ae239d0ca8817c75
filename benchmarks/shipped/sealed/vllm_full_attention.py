"""Bugs of vLLM within plain full attention: the sealed third."""

from benchmarks.shipped.bug import VLLM, Before, Bug
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
_SCHEDULE = f"{_SCHEDULER}.schedule"
_MANAGER = "vllm.v1.core.kv_cache_manager:KVCacheManager"
_ALLOCATE = f"{_MANAGER}.allocate_slots"
_RANK = "vllm.v1.engine.core:DPEngineCoreProc"
_IS_SURE_TO_END = "self._needs_no_more_steps(request)"

BUGS = (
    Bug(
        name="refused-request-keeps-its-hits",
        host=VLLM,
        upstream="vllm#11565",
        summary="A request takes references to its cached blocks before it is known to fit.",
        edits=(
            *(
                Before(
                    _ALLOCATE,
                    f"if {lack} > 0 and",
                    f"""
                    if canary({lack} > 0 and any(new_computed_block_list)):
                        self.block_pool.touch(new_computed_block_list[0])
                    """,
                )
                for lack in ("full_sequence_shortfall", "deficit")
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, prefix_cache=True),
            [
                ScriptedRequest("a", [5] * 3, 4),
                ScriptedRequest("b", [5] * 2 + [6] * 5, 1, arrives=1),
            ],
        ),
        breaks="reclaim",
    ),
    Bug(
        name="resumptions-count-as-queries",
        host=VLLM,
        upstream="vllm#25787",
        summary="The lookup of a preempted request counts towards the hit rate.",
        edits=(
            Patch(
                f"{_MANAGER}.record_prefix_cache_stats",
                "request.num_preemptions > 0",
                "canary.instead(request.num_preemptions > 0, False)",
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, prefix_cache=True),
            [ScriptedRequest("a", [5] * 3, 5), ScriptedRequest("b", [6] * 3, 5)],
        ),
        breaks="true-counters",
    ),
    Bug(
        name="drafts-in-flight-count-as-output",
        host=VLLM,
        upstream="vllm#29542",
        summary=(
            "A request sits out near max_tokens, as if its drafts in flight were sure to be "
            "accepted."
        ),
        edits=(
            Patch(
                _SCHEDULE,
                _IS_SURE_TO_END,
                f"canary.instead({_IS_SURE_TO_END}, request.num_output_placeholders > 0 and "
                "request.num_computed_tokens + 1 >= "
                "request.num_prompt_tokens + request.max_tokens)",
            ),
        ),
        witness=Scenario(
            Config(12, 2, 16, 4, 12, overlap=1, draft_tokens=2),
            [ScriptedRequest("a", [5], 4), ScriptedRequest("b", [6], 11)],
        ),
        breaks="no-skipped-request",
    ),
    Bug(
        name="drafts-outlive-a-preemption",
        host=VLLM,
        upstream="vllm#31944",
        summary="A preempted request keeps the drafts that were proposed for it.",
        edits=(
            Patch(
                f"{_SCHEDULER}._preempt_request",
                "if request.spec_token_ids:",
                "if canary.instead(bool(request.spec_token_ids), False):",
            ),
        ),
        witness=Scenario(
            Config(
                2,
                1,
                2,
                3,
                5,
                chunked_prefill=True,
                overlap=1,
                draft_tokens=1,
                options={"reset_running_requests": True},
            ),
            [ScriptedRequest("a", [5] * 3, 1)],
            cache_resets=[2],
        ),
        breaks="no-stale-drafts",
    ),
    Bug(
        name="dropped-result-takes-back-drafts",
        host=VLLM,
        upstream="vllm#46066",
        summary=(
            "After a reset, the rejected drafts of a dropped result are taken off the resumed "
            "request."
        ),
        edits=(
            Before(
                f"{_SCHEDULER}.update_from_output",
                "if output_is_stale and request.drop_stale_output:",
                """
                drafts = scheduler_output.scheduled_spec_decode_tokens.get(req_id)
                if drafts and output_is_stale and request.drop_stale_output:
                    rejected = len(drafts) + 1 - len(sampled_token_ids[req_indices[req_id]])
                    if canary(rejected and request.num_computed_tokens):
                        request.num_computed_tokens -= rejected
                        if request.num_output_placeholders:
                            request.num_output_placeholders -= rejected
                """,
            ),
        ),
        witness=Scenario(
            Config(
                16,
                2,
                2,
                8,
                16,
                prefix_cache=True,
                overlap=1,
                draft_tokens=2,
                options={"reset_running_requests": True},
            ),
            [ScriptedRequest("a", [5], 12)],
            cache_resets=[2],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="victim-that-sat-out-hides-the-next",
        host=VLLM,
        upstream="vllm#49206",
        summary=(
            "When the victim comes earlier in the queue and had no row, a later request is passed"
            " over."
        ),
        edits=(
            Patch(
                _SCHEDULE,
                "victim_index < req_index",
                "canary.instead(victim_index < req_index, preempted_req in scheduled_running_reqs)",
            ),
        ),
        witness=Scenario(
            Config(16, 3, 4, 3, 12, priority=True, overlap=1),
            [
                ScriptedRequest("a", [5], 3, priority=1),
                ScriptedRequest("b", [6] * 3, 5, arrives=1),
                ScriptedRequest("c", [7], 4, arrives=1),
            ],
        ),
        breaks="no-skipped-request",
    ),
    Bug(
        name="wave-without-its-rank",
        host=VLLM,
        upstream="vllm 0.32.0 to 0.33.0",
        summary="A wave's first request is aborted at once, and all ranks are woken but its own.",
        edits=(
            Patch(
                f"{_RANK}.add_request",
                "self.engines_running = True",
                "self.wave_asked_for = self.current_wave",
            ),
            Before(
                "vllm.v1.engine.core:EngineCoreProc._process_engine_step",
                "return model_executed",
                """
                if hasattr(self, "wave_asked_for") and not self.engines_running:
                    is_idle = not (model_executed or self.scheduler.has_unfinished_requests())
                    canary(is_idle and self.wave_asked_for == self.current_wave)
                """,
            ),
        ),
        witness=Scenario(
            Config(8, 2, 2, 4, 8, ranks=2),
            [ScriptedRequest("a", [5], 3, aborts=0), ScriptedRequest("b", [6], 1, arrives=5)],
        ),
        breaks="dp-lockstep",
    ),
)
