"""Bugs of SGLang within plain full attention: the sealed third."""

from benchmarks.shipped.bug import SGLANG, Bug
from stepcheck.scenarios.model import continuation
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_ADDER = "sglang.srt.managers.scheduler_components.prefill_admission:PrefillAdder"
_RELEASE = "sglang.srt.mem_cache.common:release_kv_cache"
_HOPEFUL = {"ignore_eos": False, "clip_max_new_tokens_estimation": 1}

BUGS = (
    Bug(
        name="admission-counts-tokens-for-pages",
        host=SGLANG,
        upstream="sglang#5081",
        summary="Admission charges a prompt its tokens, where it takes whole pages.",
        edits=(
            Patch(f"{_ADDER}.__init__", "else self.logical_page_size\n", "else 0\n"),
            Patch(
                f"{_ADDER}._storage_tokens",
                "self.ceil_paged_tokens(tokens)",
                "canary.instead(self.ceil_paged_tokens(tokens), tokens)",
            ),
            Patch(
                "sglang.srt.mem_cache.prefill_budget:PrefillBudget.reserve",
                "self.ceil_paged_tokens(extend_input_len)",
                "extend_input_len",
            ),
        ),
        witness=Scenario(
            Config(32, 6, 4, 4, 16, chunked_prefill=True, options=_HOPEFUL),
            [ScriptedRequest(id, [5], 1) for id in "abcde"],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="output-is-not-cached",
        host=SGLANG,
        upstream="sglang#16521",
        summary=(
            "A finished request enters only its prompt in the radix cache, so a next turn misses "
            "its output."
        ),
        edits=(
            Patch(
                _RELEASE,
                "up_to=owned_kv_len",
                "up_to=owned_kv_len if tree_cache.disable "
                "else canary.instead(owned_kv_len, min(owned_kv_len, len(req.origin_input_ids)))",
            ),
        ),
        witness=Scenario(
            Config(16, 2, 1, 30, 28, chunked_prefill=True, prefix_cache=True),
            [
                ScriptedRequest("a", [5] * 4, 4),
                ScriptedRequest("b", [*[5] * 4, *continuation(None, (5,) * 4, 4)], 1, arrives=6),
            ],
        ),
        breaks=None,
    ),
)
