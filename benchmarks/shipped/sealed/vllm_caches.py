"""Bugs in vLLM's windows, chunks, states and drafter.

Sealed: do not read or run these while tuning the search.
"""

from benchmarks.shipped.bug import VLLM, Bug, instead
from benchmarks.shipped.vllm_code import (
    SCHEDULE,
)
from stepcheck_spec.cache_records import Cache
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

BUGS = (
    Bug(
        name="no-lookahead-at-admission",
        host=VLLM,
        upstream="vllm 0.13.0 to 0.27.1",
        summary="A request's first row gets no blocks for the drafter.",
        edits=(
            instead(
                SCHEDULE,
                "load_kv_async and self.num_lookahead_tokens > 0",
                "self.num_lookahead_tokens > 0",
            ),
        ),
        witness=Scenario(
            Config(3, 1, 1, 5, 3, draft_tokens=2, caches=[Cache(lookahead=1)]),
            [ScriptedRequest("a", [1000], 2)],
        ),
        breaks="cache-capacity",
    ),
)
