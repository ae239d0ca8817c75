"""Bugs in vLLM's windows, chunks, states and drafter."""

from benchmarks.shipped.bug import VLLM, Bug, instead
from benchmarks.shipped.vllm_code import (
    ALLOCATE,
    STATE,
)
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="state-hit-in-its-own-step",
        host=VLLM,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A request may start from a state that the same batch has yet to save.",
        edits=(
            instead(
                f"{STATE}.get_num_blocks_to_allocate",
                "new_computed_blocks[-1].block_hash in self.cached_blocks_this_step",
                "False",
            ),
        ),
        witness=Scenario(
            Config(4, 2, 1, 3, 4, prefix_cache=True, caches=[Cache(kind=CacheKind.STATE)]),
            [ScriptedRequest("a", [10, 11], 1), ScriptedRequest("b", [10, 11, 12], 1, arrives=1)],
        ),
        breaks="kv-integrity",
    ),
    Bug(
        name="window-freed-ahead-of-results",
        host=VLLM,
        upstream="vllm 0.13.0 to 0.27.1",
        summary=(
            "Blocks are freed by the tokens that are planned, which rejected drafts take back."
        ),
        edits=(
            instead(
                ALLOCATE,
                "max(0, total_computed_tokens - request.num_in_flight_tokens)",
                "total_computed_tokens",
            ),
        ),
        witness=Scenario(
            Config(
                7,
                1,
                1,
                7,
                7,
                overlap=1,
                draft_tokens=1,
                caches=[Cache(kind=CacheKind.CHUNK, span=2)],
            ),
            [ScriptedRequest("a", [1000, 1001], 3, namespace="y")],
        ),
        breaks="kv-integrity",
    ),
)
