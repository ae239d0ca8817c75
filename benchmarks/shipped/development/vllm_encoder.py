"""Bugs in vLLM's scheduling of media."""

from benchmarks.shipped.bug import VLLM, Before, Bug, instead
from benchmarks.shipped.vllm_code import (
    ENCODINGS,
    HASHES,
    SCHEDULE,
    TRY_ENCODER,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="hash-omits-the-item-s-offset",
        host=VLLM,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A block's hash names its items, but not where they begin.",
        edits=(instead(f"{HASHES}:_gen_mm_extra_hash_keys", "offset - start_token_idx", "0"),),
        witness=Scenario(
            Config(67, 1, 2, 2, 4, prefix_cache=True, encoder_budget=67, encoder_cache=2),
            [
                ScriptedRequest("a", [6, 6], 1, media=[Item("A2", 0, 2)]),
                ScriptedRequest("b", [6, 6, 6], 1, media=[Item("A2", 1, 2)], arrives=1),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="waiting-request-keeps-its-encodings",
        host=VLLM,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A request that finds no blocks keeps its hold on the encodings that it hit.",
        edits=(
            Patch(
                SCHEDULE,
                "if request.has_encoder_inputs:\n                        "
                "self.encoder_cache_manager.free(request)",
                "canary(self.encoder_cache_manager.get_cached_input_ids(request))",
            ),
        ),
        witness=Scenario(
            Config(
                6,
                2,
                2,
                6,
                6,
                chunked_prefill=True,
                prefix_cache=True,
                caches=[Cache(), Cache(kind=CacheKind.STATE)],
                encoder_budget=6,
                encoder_cache=2,
            ),
            [
                ScriptedRequest("a", [1000], 5),
                ScriptedRequest("b", [6, 6, 6], 1, media=[Item("K2", 0, 1), Item("W2", 1, 2)]),
            ],
        ),
        breaks="progress",
    ),
    Bug(
        name="later-block-hashes-only-the-last-item",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="A block that the output completes is hashed with the prompt's last item alone.",
        edits=(
            Before(
                f"{HASHES}:get_request_block_hasher",
                "prev_block_hash_value = (",
                "if start_token_idx > 0 and mm_features and canary(0 < len(mm_features) "
                "- 1 != curr_mm_idx): curr_mm_idx = -1",
            ),
        ),
        witness=Scenario(
            Config(12, 2, 4, 8, 12, prefix_cache=True),
            [
                ScriptedRequest(
                    "a",
                    [100, 101, 102, 103, 6, 6, 106],
                    2,
                    media=[Item("x", 4, 1), Item("y", 5, 1)],
                ),
                ScriptedRequest(
                    "b",
                    [100, 101, 102, 103, 6, 6, 106, 5, 5],
                    1,
                    media=[Item("y", 5, 1)],
                    arrives=3,
                ),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="repeated-item-freed-at-its-first-end",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="An item that a prompt has twice is let go when the first of the two is done.",
        edits=(
            instead(
                f"{ENCODINGS}.free_encoder_input",
                "mm_hash in self.request_hash_refs.get(req_id, ())",
                "False",
            ),
        ),
        witness=Scenario(
            Config(
                6,
                2,
                2,
                16,
                8,
                chunked_prefill=True,
                options={"long_prefill_token_threshold": 3},
                encoder_budget=6,
                encoder_cache=2,
            ),
            [
                ScriptedRequest("a", [100, 101, 102, 6, 6], 1, media=[Item("y", 3, 2)]),
                ScriptedRequest("b", [6] * 4, 1, media=[Item("x", 0, 2), Item("x", 2, 2)]),
            ],
        ),
        breaks="encode-once",
    ),
    Bug(
        name="cached-item-may-be-cut",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="An item must stay whole only if it has yet to be encoded.",
        edits=(
            Patch(
                TRY_ENCODER,
                "< (start_pos + num_encoder_tokens)",
                "< (start_pos + num_encoder_tokens) and not canary(item_identifier in "
                "{*mm_hashes_to_schedule, *self.encoder_cache_manager.cached})",
            ),
        ),
        witness=Scenario(
            Config(
                3,
                2,
                2,
                2,
                3,
                chunked_prefill=True,
                encoder_budget=3,
                encoder_cache=2,
                whole_items=True,
            ),
            [
                ScriptedRequest("a", [6, 6], 1, media=[Item("A2", 0, 2)]),
                ScriptedRequest("b", [6, 6], 1, media=[Item("A2", 0, 2)]),
            ],
        ),
        breaks="batch-shape",
    ),
    Bug(
        name="item-at-a-chunk-s-start-may-be-cut",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="An item must stay whole only if its chunk starts before it.",
        edits=(
            Patch(
                TRY_ENCODER,
                "< (start_pos + num_encoder_tokens)",
                "< (start_pos + num_encoder_tokens) and not canary(num_computed_tokens "
                ">= start_pos)",
            ),
        ),
        witness=Scenario(
            Config(
                2,
                2,
                2,
                2,
                3,
                chunked_prefill=True,
                encoder_budget=2,
                encoder_cache=2,
                whole_items=True,
            ),
            [
                ScriptedRequest("a", [1000], 1),
                ScriptedRequest("b", [6, 6], 1, media=[Item("A2", 0, 2)]),
            ],
        ),
        breaks="batch-shape",
    ),
    Bug(
        name="drafter-stops-short-of-the-next-item",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="With a drafter, a chunk stops one token before an item that has no room.",
        edits=(
            Patch(
                TRY_ENCODER,
                "num_new_tokens, start_pos - num_computed_tokens",
                "num_new_tokens, start_pos - num_computed_tokens - canary(shift_computed_tokens)",
            ),
        ),
        witness=Scenario(
            Config(
                15,
                1,
                2,
                3,
                4,
                chunked_prefill=True,
                draft_tokens=1,
                caches=[Cache(lookahead=1)],
                encoder_budget=15,
                encoder_cache=2,
            ),
            [ScriptedRequest("a", [6, 6, 6], 1, media=[Item("A2", 0, 1), Item("B2", 1, 2)])],
        ),
        breaks="progress",
    ),
    Bug(
        name="drafter-s-position-is-not-encoded",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="An item is skipped if only the drafter's position has an embedding of it.",
        edits=(
            instead(
                TRY_ENCODER,
                "min(num_encoder_tokens, encoder_window_end - start_pos)",
                "min(num_encoder_tokens, num_computed_tokens + num_new_tokens - start_pos)",
            ),
        ),
        witness=Scenario(
            Config(
                2, 1, 2, 8, 6, chunked_prefill=True, draft_tokens=1, caches=[Cache(lookahead=1)]
            ),
            [ScriptedRequest("a", [100, 101, 6], 1, media=[Item("x", 1, 2, gaps=[0])])],
        ),
        breaks="kv-integrity",
    ),
)
