"""The model executor that vLLM's engine core talks to."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import torch
from vllm.v1 import kv_cache_interface
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput

from stepcheck_adapters.vllm.releases import construct
from stepcheck_adapters.vllm.worker import Forward, Worker

_LAYER = "model.layers.0.self_attn.attn"


class _Result(Future[ModelRunnerOutput]):
    """It is ready once the messages that came during its forward pass have been handled."""

    def __init__(self, forward: Forward, let_messages_in: Callable[[], bool]) -> None:
        super().__init__()
        self._forward = forward
        self._let_messages_in = let_messages_in
        self.set_result(
            construct(
                ModelRunnerOutput,
                req_ids=list(forward.sampled),
                req_id_to_index={id: index for index, id in enumerate(forward.sampled)},
                sampled_token_ids=list(forward.sampled.values()),
            )
        )

    def poll(self) -> bool:
        return not self._let_messages_in()

    def wait_briefly(self, *arguments: object) -> None:
        """With this and `poll`, the core handles input meanwhile, as beside real workers."""

    def result(self, timeout: float | None = None) -> ModelRunnerOutput:
        self._let_messages_in()
        self._forward.mark_received()
        return super().result(timeout)


class Layers:
    """What start-up asks of an executor. The model has one full-attention layer."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        return [{_LAYER: self._layer()}]

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        return [{_LAYER: FullAttentionManager.layer_config(self._layer())}]

    def _layer(self) -> Any:
        spec = getattr(kv_cache_interface, "FullAttentionSpec", kv_cache_interface.AttentionSpec)
        return spec(block_size=self._block_size, num_kv_heads=1, head_size=64, dtype=torch.float32)

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBNHC"]]

    def determine_available_memory(self) -> list[int]:
        """Any amount will do, because `num_gpu_blocks_override` sizes the pool."""
        return [1 << 30]

    def _nothing_to_do(self, *arguments: object) -> None:
        """There is no device to set up, or to wait for."""

    register_failure_callback = set_kv_cache_layout = collective_rpc = _nothing_to_do
    initialize_from_config = compile_or_warm_up_model = _nothing_to_do


class ModelExecutor(Layers):
    """It runs the model on a `Worker`."""

    is_sleeping = False
    let_messages_in: Callable[[], bool]
    """Set by the core. It says whether any message is waiting."""

    def __init__(self, worker: Worker, block_size: int) -> None:
        super().__init__(block_size)
        self.worker = worker
        self._last = Forward()

    def execute_model(self, plan: SchedulerOutput, non_block: bool = False) -> Any:
        self._last = self.worker.execute(plan)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output: object, non_block: bool = False) -> Any:
        result = _Result(self._last, self.let_messages_in)
        return result if non_block else result.result()

    def take_draft_token_ids(self) -> DraftTokenIds:
        return DraftTokenIds(list(self._last.drafts), list(self._last.drafts.values()))

    def execute_dummy_batch(self) -> None:
        self.worker.execute_placeholder()
