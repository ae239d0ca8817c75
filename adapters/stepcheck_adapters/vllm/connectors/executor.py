"""A model executor with a connector's worker half, which it calls as the GPU model runner does.

The calls go through vLLM's own `ActiveKVConnector`. The KV tensors are real, small and on the CPU,
so that a connector can work out its addresses. Nothing reads or writes them.
"""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.gpu import kv_connector
from vllm.v1.worker.utils import allocate_kv_cache

from stepcheck_adapters.vllm.connectors.site import site
from stepcheck_adapters.vllm.executor import ModelExecutor, Result
from stepcheck_adapters.vllm.worker import Worker

kv_connector.time = SimpleNamespace(monotonic=lambda: 0.0)  # Or polling would depend on speed.


class ConnectedExecutor(ModelExecutor):
    def __init__(self, worker: Worker, made: VllmConfig) -> None:
        super().__init__(worker)
        self.launched = 0
        self._made, self._site = made, site()

    def initialize_from_config(self, layouts: list[Any]) -> None:
        super().initialize_from_config(layouts)
        made = self._made
        self.connector = KVConnectorFactory.create_connector(
            made, KVConnectorRole.WORKER, self.layout
        )
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        order = made.cache_config.get_resolved_kv_cache_layout()
        self._tensors = allocate_kv_cache(self.layout, torch.device("cpu"), order)
        self._hooks = kv_connector.ActiveKVConnector(made, self._tensors)

    def execute_model(self, plan: SchedulerOutput, non_block: bool = False) -> Any:
        if not plan.total_num_scheduled_tokens:
            self._result = Result(self.worker.execute(plan), self.let_messages_in)
            self._result.output.kv_connector_output = self._hooks.no_forward(
                plan
            ).kv_connector_output
            return self.sample_tokens(None, non_block)
        self._hooks.pre_forward(plan)
        self._last = self.worker.execute(plan)
        self.launched += 1
        self._hooks.finish_forward()
        self._result = Result(self._last, self.let_messages_in)
        self._result.on_taken = partial(
            self._take, self.launched, self._hooks.transfer_results_taker()
        )
        self._result.output.kv_connector_output = self._hooks.post_forward(plan.finished_req_ids)
        return self.sample_tokens(None, non_block)

    def sample_tokens(self, grammar_output: object, non_block: bool = False) -> Any:
        return self._result if non_block else self._result.result()

    def init_kv_output_aggregator(self, connector: object) -> None:
        """There is one worker."""

    def get_kv_connector_handshake_metadata(self) -> None:
        """With none, the scheduler's half opens no listener."""

    def _take(self, serial: int, add_transfers: Any, output: ModelRunnerOutput) -> None:
        """The core has waited for a batch."""
        self._site.executor.synced(self._site.rank, running=self.launched - serial)
        if add_transfers:
            add_transfers(output)
