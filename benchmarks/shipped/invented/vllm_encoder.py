"""Invented bugs in vLLM's scheduling of media."""

from benchmarks.shipped.bug import VLLM, Before, Bug, without
from benchmarks.shipped.vllm_code import (
    ENCODINGS,
    HASHES,
    SCHEDULE,
    SCHEDULER,
    TRY_ENCODER,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.cache_records import Cache
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="items-cost-no-budget",
        host=VLLM,
        summary="Each item is compared with the step's whole encoder budget.",
        edits=(without(TRY_ENCODER, "encoder_compute_budget -= num_encoder_embeds"),),
        witness=Scenario(
            Config(2, 1, 2, 2, 4, chunked_prefill=True, encoder_budget=2, encoder_cache=3),
            [ScriptedRequest("a", [6, 6, 6], 1, media=[Item("V1", 0, 1), Item("R2", 1, 2)])],
        ),
        breaks="token-budget",
    ),
    Bug(
        name="room-for-one-item-at-a-time",
        host=VLLM,
        summary="The room for an item is judged without the earlier items of its chunk.",
        edits=(
            Patch(
                f"{ENCODINGS}.can_allocate",
                "num_embeds += num_embeds_to_schedule",
                "canary(num_embeds_to_schedule)",
            ),
        ),
        witness=Scenario(
            Config(12, 1, 2, 2, 4, chunked_prefill=True, encoder_budget=12, encoder_cache=2),
            [ScriptedRequest("a", [6, 6, 6], 1, media=[Item("A2", 0, 1), Item("B2", 1, 2)])],
        ),
        breaks="no-crash",
    ),
    Bug(
        name="victim-keeps-its-encodings",
        host=VLLM,
        summary="A preempted request keeps its hold on its encodings.",
        edits=(
            Patch(
                f"{SCHEDULER}._preempt_request",
                "self.encoder_cache_manager.free(request)",
                "canary(self.encoder_cache_manager.get_cached_input_ids(request))",
            ),
        ),
        witness=Scenario(
            Config(
                29,
                5,
                3,
                26,
                54,
                chunked_prefill=True,
                overlap=2,
                draft_tokens=1,
                options={
                    "reset_running_requests": True,
                    "long_prefill_token_threshold": 4,
                    "scheduler_reserve_full_isl": False,
                },
                encoder_budget=29,
                encoder_cache=2,
            ),
            [
                ScriptedRequest(
                    "d",
                    [*range(1291, 1296), *range(1298, 1305), *range(1307, 1321)],
                    17,
                    arrives=17,
                ),
                ScriptedRequest(
                    "e",
                    [*range(1392, 1398), *[6] * 6, *range(1404, 1427), 6, 6],
                    2,
                    media=[
                        Item("B2", 6, 2),
                        Item("B2", 8, 2),
                        Item("B2", 10, 2),
                        Item("A2", 35, 2),
                    ],
                    arrives=20,
                ),
                ScriptedRequest(
                    "h",
                    [*range(1679, 1684), 6, 6, 1686, 1687, 6, 6, *range(1690, 1730), 6, 6],
                    1,
                    media=[Item("B2", 5, 2), Item("A2", 9, 2), Item("A2", 51, 2)],
                    arrives=36,
                ),
                ScriptedRequest(
                    "i",
                    [
                        *(
                            *range(1776, 1791),
                            6,
                            6,
                            *range(1793, 1805),
                            6,
                            6,
                            1807,
                            6,
                            6,
                            1810,
                            1811,
                            1812,
                        ),
                        *(6, 6, *range(1815, 1827)),
                    ],
                    3,
                    media=[
                        Item("A2", 15, 2),
                        Item("B2", 29, 2),
                        Item("A2", 32, 2),
                        Item("A2", 37, 2),
                    ],
                    arrives=39,
                ),
            ],
            cache_resets=[29, 36],
        ),
        breaks="progress",
    ),
    Bug(
        name="aborted-request-keeps-its-encodings",
        host=VLLM,
        summary="A request that ends within an item never lets go of its encoding.",
        edits=(
            Patch(
                f"{SCHEDULER}._free_request",
                "self.encoder_cache_manager.free(request)",
                "canary(self.encoder_cache_manager.get_cached_input_ids(request))",
            ),
        ),
        witness=Scenario(
            Config(
                12,
                1,
                1,
                4,
                4,
                chunked_prefill=True,
                options={"long_prefill_token_threshold": 2},
                encoder_budget=12,
                encoder_cache=2,
            ),
            [
                ScriptedRequest(
                    "a", [1000, 6, 6], 1, media=[Item("D3-0", 0, 3, gaps=[0])], aborts=1
                ),
                ScriptedRequest("b", [1097], 1),
            ],
        ),
        breaks="reclaim",
    ),
    Bug(
        name="eviction-is-not-told",
        host=VLLM,
        summary="The worker never hears that an encoding was evicted.",
        edits=(without(f"{ENCODINGS}.can_allocate", "self.freed.append(mm_hash)"),),
        witness=Scenario(
            Config(7, 1, 2, 1, 2, encoder_budget=7, encoder_cache=1),
            [ScriptedRequest("z", [6], 1, media=[Item("last", 0, 1)])],
        ),
        breaks="cache-capacity",
    ),
    Bug(
        name="encoding-freed-after-its-first-chunk",
        host=VLLM,
        summary="A request lets go of an encoding as soon as it has begun the item.",
        edits=(
            Patch(
                f"{SCHEDULER}._free_encoder_inputs",
                "start_pos + num_tokens\n",
                "start_pos + canary.instead(num_tokens, 1)\n",
            ),
        ),
        witness=Scenario(
            Config(
                96,
                2,
                5,
                2,
                4,
                chunked_prefill=True,
                priority=True,
                options={"long_prefill_token_threshold": 2},
                encoder_budget=96,
                encoder_cache=3,
            ),
            [
                ScriptedRequest("a", [6, 6, 6], 1, priority=1, media=[Item("A3", 0, 3)]),
                ScriptedRequest("b", [1097, 1098, 6], 1, media=[Item("B3", 2, 1)]),
            ],
        ),
        breaks="encode-once",
    ),
    Bug(
        name="hit-encoding-stays-evictable",
        host=VLLM,
        summary="An encoding that a request hits on stays among those that may be evicted.",
        edits=(
            Patch(
                f"{ENCODINGS}.check_and_update_cache",
                "if not self.cached[mm_hash]:",
                "if canary(not self.cached[mm_hash]): return True\n        if False:",
            ),
        ),
        witness=Scenario(
            Config(6, 2, 1, 10, 8, chunked_prefill=True, encoder_budget=6, encoder_cache=3),
            [
                ScriptedRequest("a", [1000, 1001, 1002], 1),
                ScriptedRequest(
                    "b", [6] * 7, 1, media=[Item("A3", 0, 3), Item("A3", 3, 3), Item("C2", 6, 1)]
                ),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="drafter-hash-omits-the-next-item",
        host=VLLM,
        summary=(
            "With a drafter, a block's hash has the next token, but not the item that it stands "
            "for."
        ),
        edits=(
            Patch(
                f"{HASHES}:generate_lookahead_block_hash_extra_keys",
                "request, start_token_idx, hash_end_token_idx,",
                "request, start_token_idx, canary.instead(hash_end_token_idx, end_token_idx),",
            ),
        ),
        witness=Scenario(
            Config(
                5,
                1,
                1,
                6,
                5,
                prefix_cache=True,
                draft_tokens=1,
                caches=[Cache(lookahead=1)],
                encoder_budget=5,
                encoder_cache=1,
                whole_items=True,
            ),
            [
                ScriptedRequest("a", [10, 11, 12, 6], 1),
                ScriptedRequest("b", [10, 11, 12, 6], 1, media=[Item("A1", 3, 1)]),
            ],
        ),
        breaks="draft-kv",
    ),
    Bug(
        name="several-items-wait-for-an-idle-engine",
        host=VLLM,
        summary=(
            "A request with several items is passed over while any other runs, and so may starve."
        ),
        edits=(
            Before(
                SCHEDULE,
                "if request.num_stale_output_tokens and not request.drop_stale_output:",
                "if canary(len(request.mm_features) > 1 and (self.running or "
                "len(request_queue) > 1 and any(len(each.mm_features) < 2 for each in "
                "request_queue))):\n    skip_request(request_queue)\n    continue",
            ),
        ),
        witness=Scenario(
            Config(8, 4, 2, 40, 8, chunked_prefill=True, encoder_budget=8, encoder_cache=8),
            [
                ScriptedRequest("a", [6, 6], 1, media=[Item("A1", 0, 1), Item("B1", 1, 1)]),
                *(ScriptedRequest(f"r{n:02}", [100 + n], 2, arrives=n) for n in range(40)),
            ],
        ),
        breaks="bounded-wait",
    ),
)
