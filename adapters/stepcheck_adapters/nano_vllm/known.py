"""The defect of nano-vllm's scheduler. docs/reference/findings.md traces it to its cause."""

from attrs import evolve

from stepcheck_adapters.defects import defect
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Config


class _NoMoreSeatsThanBudget(Engine):
    """As a check at start-up would mend it. Unlike a patch to the loop, this fits every fork."""

    def __init__(self, config: Config, executor: Executor) -> None:
        seats = min(config.max_batch_requests, config.max_batch_tokens)
        super().__init__(evolve(config, max_batch_requests=seats), executor)


KNOWN = (
    Known(
        "token-budget",
        "a decode step is limited by max_num_seqs alone, which may exceed the budget",
        defect("nano-vllm-0.2.0-decodes-over-budget"),
        lambda scenario: scenario.config.max_batch_requests > scenario.config.max_batch_tokens,
        # The cure changes the schedule, and so would make other failures go away too.
        matching=r"tokens \((1 for \S+ \+ )+1 for \S+\)",
        cure=_NoMoreSeatsThanBudget,
        releases="nanovllm>=0.2",
    ),
)
