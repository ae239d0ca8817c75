"""The model executor that vLLM's engine core talks to."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from stepcheck_adapters.vllm.layers import Layers
from stepcheck_adapters.vllm.releases import construct
from stepcheck_adapters.vllm.worker import Forward, Worker
from stepcheck_spec.records import Row

Convert = Callable[[ModelRunnerOutput, SchedulerOutput, Sequence[Row]], ModelRunnerOutput]


class Result(Future[ModelRunnerOutput]):
    """It is ready once the messages that came during its forward pass have been handled."""

    def __init__(
        self,
        forward: Forward,
        let_messages_in: Callable[[], bool],
        convert: Callable[[ModelRunnerOutput], ModelRunnerOutput] = lambda output: output,
    ) -> None:
        super().__init__()
        self._forward = forward
        self._let_messages_in = let_messages_in
        self.on_taken: Callable[[ModelRunnerOutput], None] | None = None
        output = construct(
            ModelRunnerOutput,
            req_ids=list(forward.sampled),
            req_id_to_index={id: index for index, id in enumerate(forward.sampled)},
            sampled_token_ids=list(forward.sampled.values()),
        )
        self.set_result(convert(output))

    def poll(self) -> bool:
        return not self._let_messages_in()

    def wait_briefly(self, *arguments: object) -> None:
        """With this and `poll`, the core handles input meanwhile, as beside real workers."""

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        self._let_messages_in()
        self._forward.mark_received()
        output, on_taken, self.on_taken = super().result(timeout), self.on_taken, None
        if on_taken:
            on_taken(output)
        return output

    @property
    def output(self) -> ModelRunnerOutput:
        """For the worker's side, which does not wait."""
        return super().result()


class ModelExecutor(Layers):
    """It runs the model on a `Worker`."""

    is_sleeping = False
    let_messages_in: Callable[[], bool]
    """Set by the core. It says whether any message is waiting."""

    def __init__(self, worker: Worker, convert: Convert = lambda output, *_: output) -> None:
        super().__init__(worker.config)
        self.worker = worker
        self._convert = convert
        self._last = Forward()

    def initialize_from_config(self, layouts: list[Any]) -> None:
        super().initialize_from_config(layouts)
        self.worker.tables.groups, self.worker.tables.layout = self.groups, self.layout

    def execute_model(self, plan: SchedulerOutput, non_block: bool = False) -> Any:
        self._plan, self._last = plan, self.worker.execute(plan)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output: object, non_block: bool = False) -> Any:
        result = Result(
            self._last,
            self.let_messages_in,
            lambda output: self._convert(output, self._plan, self._last.rows),
        )
        return result if non_block else result.result()

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds(list(self._last.drafts), list(self._last.drafts.values()))

    def reset_encoder_cache(self) -> None:
        if self.worker.encodings:
            self.worker.encodings.reset()

    def execute_dummy_batch(self) -> None:
        self.worker.execute_placeholder()
