"""Bugs in vLLM's scheduling of media.

Sealed: do not read or run these while tuning the search.
"""

from benchmarks.shipped.bug import VLLM, Bug, without
from benchmarks.shipped.vllm_code import (
    CORE,
    SCHEDULE,
    TRY_ENCODER,
)
from stepcheck_adapters.patches import Patch
from stepcheck_spec.media_records import Item
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="encodings-outlive-a-reset",
        host=VLLM,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="Nothing clears the encoder's cache when the weights change.",
        edits=(
            without(f"{CORE}.reset_encoder_cache", "self.scheduler.reset_encoder_cache()"),
            without(f"{CORE}.reset_encoder_cache", "self.model_executor.reset_encoder_cache()"),
        ),
        witness=Scenario(
            Config(16, 1, 2, 1, 2, encoder_budget=16, encoder_cache=1),
            [
                ScriptedRequest("a", [6], 1, media=[Item("A1", 0, 1)]),
                ScriptedRequest("b", [6], 1, media=[Item("A1", 0, 1)]),
            ],
            cache_resets=[1],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="victim-s-encoding-stays-booked",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary=(
            "A victim's encoding is taken out of the plan, and stays in the scheduler's cache."
        ),
        edits=(Patch(SCHEDULE, "and not self.is_encoder_decoder", "and not canary(True)"),),
        witness=Scenario(
            Config(
                4,
                2,
                2,
                5,
                9,
                chunked_prefill=True,
                priority=True,
                options={"long_prefill_token_threshold": 2, "scheduler_reserve_full_isl": False},
            ),
            [
                ScriptedRequest(
                    "a",
                    [100, 101, 102, 103, 104, 105, 6, 6],
                    1,
                    priority=1,
                    media=[Item("x", 6, 2)],
                ),
                ScriptedRequest("b", [200, 201], 4, arrives=1),
            ],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="second-use-in-a-step-holds-nothing",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="An item that one chunk has twice is held only for the first of the two.",
        edits=(without(TRY_ENCODER, "duplicate_encoder_inputs.append(i)"),),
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
        name="encoder-splits-an-unchunked-prompt",
        host=VLLM,
        upstream="vllm 0.27.1 to 0.35.0",
        summary="Without chunked prefill, a prompt is still cut before an item that has no room.",
        edits=(
            Patch(
                SCHEDULE,
                "and num_new_tokens < request.num_tokens - num_computed_tokens",
                "and canary(num_new_tokens < request.num_tokens - num_computed_tokens) and False",
            ),
        ),
        witness=Scenario(
            Config(28, 2, 2, 2, 3, encoder_budget=28, encoder_cache=1),
            [
                ScriptedRequest("a", [6], 1, media=[Item("C1", 0, 1)]),
                ScriptedRequest("b", [1097, 6], 1, media=[Item("B1", 1, 1)]),
            ],
        ),
        breaks="batch-shape",
    ),
)
