"""Bugs of transformers within plain full attention: the sealed third."""

from benchmarks.shipped.bug import TRANSFORMERS, Bug
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_PACKAGE = "transformers.generation.continuous_batching"
_PROCESSOR = f"{_PACKAGE}.continuous_api:ContinuousBatchProcessor"

BUGS = (
    Bug(
        name="oversize-request-ends-the-loop",
        host=TRANSFORMERS,
        upstream="transformers 5.20.0 to 5.27.1",
        summary=(
            "A request that can never fit the pool is not refused, and ends the generation loop."
        ),
        edits=(
            *(
                Patch(f"{_PROCESSOR}.{method}", check, f"canary.instead({check}, True)")
                for method, check in (
                    (
                        "_update_tp_group_state",
                        "self.cache.can_hold_request(len(state.initial_tokens) + 1)",
                    ),
                    ("update_batch", "self.cache.can_hold_request(state.current_len() + 1)"),
                )
            ),
        ),
        witness=Scenario(
            Config(8, 2, 4, 2, 8, chunked_prefill=True), [ScriptedRequest("a", [5] * 9, 1)]
        ),
        breaks="no-crash",
    ),
)
