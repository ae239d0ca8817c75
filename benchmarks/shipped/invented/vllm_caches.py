"""Invented bugs in vLLM's windows, chunks, states and drafter."""

from benchmarks.shipped.bug import VLLM, Bug, instead, without
from benchmarks.shipped.vllm_code import (
    CHUNK,
    HASHES,
    HYBRID_HIT,
    STATE,
    WINDOW,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="window-freed-a-token-early",
        host=VLLM,
        summary="A window is taken to be one token shorter when its blocks are freed.",
        edits=(
            instead(
                f"{WINDOW}.get_num_skipped_tokens",
                "max(0, num_computed_tokens - self.num_retained_tokens)",
                "max(0, num_computed_tokens + 1 - self.num_retained_tokens)",
            ),
        ),
        witness=Scenario(
            Config(3, 1, 1, 4, 3, prefix_cache=True, caches=[Cache(kind=CacheKind.WINDOW, span=2)]),
            [ScriptedRequest("a", [10], 1), ScriptedRequest("b", [10, 11], 1)],
        ),
        breaks="cache-capacity",
    ),
    Bug(
        name="window-never-freed",
        host=VLLM,
        summary="A window keeps the blocks that it has passed.",
        edits=(
            instead(
                f"{WINDOW}.get_num_skipped_tokens",
                "max(0, num_computed_tokens - self.num_retained_tokens)",
                "0",
            ),
        ),
        witness=Scenario(
            Config(41, 1, 3, 15, 41, caches=[Cache(kind=CacheKind.WINDOW, span=2)]),
            [ScriptedRequest("a", [1000], 40)],
        ),
        breaks="window-release",
    ),
    Bug(
        name="window-hit-rounds-down",
        host=VLLM,
        summary="A hit needs only the blocks that the window covers whole.",
        edits=(
            instead(
                f"{WINDOW}.find_longest_cache_hit",
                "num_contiguous_blocks >= sliding_window_contiguous_blocks",
                "num_contiguous_blocks >= (manager_config.params.sliding_window - 1) // block_size",
            ),
        ),
        witness=Scenario(
            Config(
                8,
                1,
                3,
                4,
                8,
                prefix_cache=True,
                options={"retention": 2},
                caches=[Cache(kind=CacheKind.WINDOW, span=5)],
            ),
            [
                ScriptedRequest("a", [1000, 1001, 1002], 4),
                ScriptedRequest("b", [1000, 1001, 1002, 5, 4, 4, 2], 1),
            ],
        ),
        breaks="cache-capacity",
    ),
    Bug(
        name="window-hit-spans-a-gap",
        host=VLLM,
        summary="A block that is missing does not end a window's run of cached blocks.",
        edits=(
            Patch(
                f"{WINDOW}.find_longest_cache_hit",
                "else:\n                num_contiguous_blocks = 0",
                "else: canary(num_contiguous_blocks)",
            ),
        ),
        witness=Scenario(
            Config(
                9,
                2,
                2,
                6,
                9,
                prefix_cache=True,
                options={"retention": None},
                caches=[Cache(kind=CacheKind.WINDOW, span=4)],
            ),
            [
                ScriptedRequest("a", [5] * 7, 2),
                ScriptedRequest("b", range(200, 205), 1, arrives=3),
                ScriptedRequest("c", [5] * 7, 1, arrives=5),
            ],
        ),
        breaks="cache-capacity",
    ),
    Bug(
        name="chunk-freed-a-token-early",
        host=VLLM,
        summary="A chunk's blocks are freed before its last token has run.",
        edits=(
            instead(
                f"{CHUNK}.get_num_skipped_tokens",
                "num_computed_tokens // self.attention_chunk_size",
                "(num_computed_tokens + 1) // self.attention_chunk_size",
            ),
        ),
        witness=Scenario(
            Config(3, 2, 2, 2, 3, caches=[Cache(kind=CacheKind.CHUNK, span=2)]),
            [
                ScriptedRequest("a", [1000], 2),
                ScriptedRequest("b", [1097], 1),
                ScriptedRequest("c", [1194, 1195], 1),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="no-state-block-for-the-last-draft",
        host=VLLM,
        summary="Without prefix caching, a state gets one block too few for its drafts.",
        edits=(
            instead(
                f"{STATE}.allocate_new_blocks",
                "self.block_size * self.num_speculative_blocks",
                "self.block_size * (self.num_speculative_blocks - 1)",
            ),
        ),
        witness=Scenario(
            Config(7, 1, 1, 2, 7, draft_tokens=1, caches=[Cache(kind=CacheKind.STATE)]),
            [ScriptedRequest("a", [1000], 6)],
        ),
        breaks="cache-capacity",
    ),
    Bug(
        name="state-freed-before-its-copy",
        host=VLLM,
        summary="The last state's block is freed in the step that still copies from it.",
        edits=(
            Patch(
                f"{STATE}.get_num_skipped_tokens",
                "return num_computed_tokens - 1",
                "return num_computed_tokens - 1 + canary(num_computed_tokens)",
            ),
        ),
        witness=Scenario(
            Config(3, 1, 1, 2, 3, prefix_cache=True, caches=[Cache(kind=CacheKind.STATE)]),
            [ScriptedRequest("a", [3], 1), ScriptedRequest("b", [3, 3], 1)],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="preempted-state-counts-as-allocated",
        host=VLLM,
        summary="A request that resumes is taken to have its blocks for drafts still.",
        edits=(
            without(
                f"{STATE}.pop_blocks_for_free", "self._allocated_block_reqs.discard(request_id)"
            ),
        ),
        witness=Scenario(
            Config(
                2,
                1,
                1,
                3,
                2,
                prefix_cache=True,
                overlap=1,
                draft_tokens=1,
                options={"reset_running_requests": True},
                caches=[Cache(kind=CacheKind.STATE)],
            ),
            [ScriptedRequest("a", [1000], 1)],
            cache_resets=[1],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="state-tail-is-not-copied",
        host=VLLM,
        summary="A state within a block is cached in a copy that is never made.",
        edits=(
            Patch(
                f"{STATE}.allocate_new_blocks",
                "self._pending_cow_copies.append((source_block, cow_block))",
                "self._pending_cow_copies.append((canary.instead(source_block, "
                "cow_block), cow_block)); cow_block.ref_cnt += 1; source_block.ref_cnt "
                "-= 1",
            ),
        ),
        witness=Scenario(
            Config(
                4,
                1,
                4,
                5,
                4,
                prefix_cache=True,
                options={"match_unit": 2},
                caches=[Cache(kind=CacheKind.STATE), Cache()],
            ),
            [ScriptedRequest("a", [5, 5, 10], 1), ScriptedRequest("b", [5, 5, 10], 1)],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="drafter-hash-omits-the-next-token",
        host=VLLM,
        summary="With a drafter, a block is found by its own tokens alone.",
        edits=(
            Patch(
                f"{HASHES}:get_request_block_hasher",
                "request.all_token_ids[end_token_idx])",
                "canary(True))",
            ),
        ),
        witness=Scenario(
            Config(3, 1, 1, 4, 3, prefix_cache=True, draft_tokens=1, caches=[Cache(lookahead=1)]),
            [ScriptedRequest("a", [10], 1), ScriptedRequest("b", [10, 11], 1)],
        ),
        breaks="draft-kv",
    ),
    Bug(
        name="groups-agree-in-one-pass",
        host=VLLM,
        summary="A hit that one group has shortened is not put to the earlier groups again.",
        edits=(
            Patch(HYBRID_HIT, "if is_simple_hybrid:", "if canary.instead(is_simple_hybrid, True):"),
        ),
        witness=Scenario(
            Config(
                5,
                1,
                3,
                4,
                5,
                prefix_cache=True,
                caches=[Cache(kind=CacheKind.CHUNK, span=3), Cache(kind=CacheKind.STATE)],
            ),
            [ScriptedRequest("z", range(1097, 1101), 1)],
        ),
        breaks="cache-capacity",
    ),
)
