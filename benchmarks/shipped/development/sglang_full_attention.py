"""Bugs of SGLang within plain full attention."""

from benchmarks.shipped.bug import SGLANG, Before, Bug
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_BATCH = "sglang.srt.managers.schedule_batch:ScheduleBatch"
_ADDER = "sglang.srt.managers.scheduler_components.prefill_admission:PrefillAdder"
_RELEASE = "sglang.srt.mem_cache.common:release_kv_cache"
_DELAYER = "sglang.srt.managers.prefill_delayer"
_HOPEFUL = {"ignore_eos": False, "clip_max_new_tokens_estimation": 1}

BUGS = (
    Bug(
        name="decode-counts-tokens-for-pages",
        host=SGLANG,
        upstream="sglang#4913",
        summary=(
            "The check before a decode asks for a token for each request, where it may take a page."
        ),
        edits=(
            Patch(
                f"{_BATCH}.check_decode_mem",
                "num_tokens=num_tokens",
                "num_tokens=canary.instead(max(num_tokens, len(requests)), len(requests))",
            ),
        ),
        witness=Scenario(
            Config(16, 2, 4, 7, 28, chunked_prefill=True, options=_HOPEFUL),
            [ScriptedRequest("a", [5] * 3, 14), ScriptedRequest("b", [6] * 3, 14)],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="retraction-leaks-a-split-page",
        host=SGLANG,
        upstream="sglang#4977",
        summary=(
            "A retracted request is freed from the page after its prompt, and leaks the one "
            "between."
        ),
        edits=(
            Before(
                _RELEASE,
                "tree_cache.free_kv_row(",
                """
                prompt, page = len(req.origin_input_ids), tree_cache.page_size
                is_split = 0 < prompt - req.kv.cache_protected_len < page
                if canary(is_split and not (checkpoint or req.finished() or tree_cache.disable)):
                    req.kv.cache_protected_len += page
                """,
            ),
        ),
        witness=Scenario(
            Config(16, 2, 4, 7, 28, chunked_prefill=True, prefix_cache=True, options=_HOPEFUL),
            [ScriptedRequest("a", [5] * 3, 14), ScriptedRequest("b", [6] * 3, 14)],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="resumed-request-is-charged-its-prompt",
        host=SGLANG,
        upstream="sglang#7434",
        summary=(
            "With ignore_eos, a retracted request is admitted as if it had no output to recompute."
        ),
        edits=(
            Before(
                f"{_ADDER}._paged_input",
                "return (",
                "prompt_tokens -= canary.instead(0, min(len(req.output_ids), prompt_tokens))",
            ),
        ),
        witness=Scenario(
            Config(
                32,
                2,
                1,
                24,
                24,
                chunked_prefill=True,
                priority=True,
                options={"retract_on_reset": True},
            ),
            [
                ScriptedRequest("a", [5] * 2, 14, priority=5),
                ScriptedRequest("b", [6] * 14, 2, arrives=12),
            ],
            cache_resets=[12],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="resumption-counts-as-cached",
        host=SGLANG,
        upstream="sglang#11900",
        summary="What a retracted request finds in the cache is added to its cached_tokens again.",
        edits=(
            Patch(
                f"{_BATCH}.prepare_for_extend",
                "if not req.retracted_stain:",
                "if not req.retracted_stain or canary(pre_len != req.already_computed):",
            ),
        ),
        witness=Scenario(
            Config(16, 1, 1, 60, 28, chunked_prefill=True, prefix_cache=True, priority=True),
            [
                ScriptedRequest("a", [5] * 4, 8, priority=20),
                ScriptedRequest("b", [6] * 3, 2, arrives=3),
            ],
        ),
        breaks="true-counters",
    ),
    Bug(
        name="chunked-request-takes-two-seats",
        host=SGLANG,
        upstream="sglang#30295",
        summary=(
            "A request between chunks is counted twice, and the batch stays one short of its limit."
        ),
        edits=(
            Patch(
                "sglang.srt.managers.scheduler:Scheduler.get_num_allocatable_reqs",
                "+ num_held_rows",
                "+ canary.instead(num_held_rows, 0)",
            ),
        ),
        witness=Scenario(
            Config(8, 3, 1, 300, 80, chunked_prefill=True),
            [
                ScriptedRequest("a", [4], 60),
                ScriptedRequest("b", [5] * 10, 60, arrives=2),
                ScriptedRequest("c", [6], 1, arrives=2),
            ],
        ),
        breaks="continuous-admission",
    ),
    Bug(
        name="delayer-waits-without-bound",
        host=SGLANG,
        upstream="sglang#32880",
        summary=(
            "When every rank could prefill and few seats are free, the delayer holds them back "
            "for ever."
        ),
        edits=(
            Patch(f"{_DELAYER}:RecentPrefillBatchSizeTracker.__init__", "maxlen=window_size", ""),
            Before(
                f"{_DELAYER}:PrefillDelayer._negotiate_should_allow_prefill_pure",
                "# Bound the wait",
                """
                if canary(prev_state and prev_state.delayed_count >= self._max_delay_passes - 1):
                    prev_state = None
                """,
            ),
        ),
        witness=Scenario(
            Config(
                16,
                3,
                1,
                600,
                140,
                chunked_prefill=True,
                overlap=1,
                options={"enable_prefill_delayer": True, "prefill_delayer_max_delay_passes": 2},
            ),
            [
                ScriptedRequest("a", [5], 110),
                ScriptedRequest("b", [6], 2),
                ScriptedRequest("c", [7], 110),
                ScriptedRequest("d", [8], 2, arrives=6),
                ScriptedRequest("e", [9], 2, arrives=14),
            ],
        ),
        breaks="continuous-admission",
    ),
)
