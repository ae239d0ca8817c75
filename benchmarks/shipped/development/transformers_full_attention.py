"""Bugs of transformers within plain full attention."""

from benchmarks.shipped.bug import TRANSFORMERS, Before, Bug
from stepcheck_adapters.patches import Patch
from stepcheck_spec.records import Config
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_PACKAGE = "transformers.generation.continuous_batching"
_PROCESSOR = f"{_PACKAGE}.continuous_api:ContinuousBatchProcessor"

BUGS = (
    Bug(
        name="starved-requests-stall",
        host=TRANSFORMERS,
        upstream="transformers#46587",
        summary="Requests that get no block just wait, for as long as any other can run.",
        edits=(
            Patch(
                f"{_PROCESSOR}.prepare_next_batch",
                "if self.scheduler.starved_requests:",
                "if canary.instead(bool(self.scheduler.starved_requests), False):",
            ),
        ),
        witness=Scenario(
            Config(12, 3, 4, 4, 16, chunked_prefill=True),
            [ScriptedRequest(id, [5] * 3, 8) for id in "abc"],
        ),
        breaks=None,
    ),
    Bug(
        name="second-reset-loses-output",
        host=TRANSFORMERS,
        upstream="transformers 5.0.0 to 5.4.0",
        summary="A request that is preempted twice takes part of its output for its prompt.",
        edits=(
            Before(
                f"{_PACKAGE}.requests:RequestState.create_equivalent_initial_request",
                "return new_state",
                """
                if canary(self._true_initial_tokens):
                    new_state._true_initial_tokens += len(self.initial_tokens)
                """,
            ),
        ),
        witness=Scenario(
            Config(16, 3, 4, 5, 20, chunked_prefill=True, options={"safety_margin": 0.0}),
            [
                ScriptedRequest("a", [5] * 2, 8),
                ScriptedRequest("b", [6] * 2, 16),
                ScriptedRequest("c", [7] * 2, 16),
            ],
        ),
        breaks="output",
    ),
)
