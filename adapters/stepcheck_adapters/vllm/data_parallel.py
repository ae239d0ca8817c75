"""vLLM's data-parallel busy loop, with every rank in one process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreOutputs, core
from vllm.v1.engine.utils import EngineZmqAddresses

from stepcheck_adapters.vllm.coordinator import Coordinator
from stepcheck_adapters.vllm.core import Core
from stepcheck_adapters.vllm.executor import ModelExecutor
from stepcheck_adapters.vllm.group import ProcessGroup

_TO_THE_COORDINATOR = -1


class DataParallelCore(Core, core.DPEngineCoreProc):
    """A rank that runs dummy batches for as long as any other has work."""

    def __init__(
        self,
        config: VllmConfig,
        executor: ModelExecutor,
        group: ProcessGroup,
        coordinator: Coordinator,
    ) -> None:
        self.dp_group, self._coordinator = group, coordinator
        super().__init__(config, executor)
        self.engine_index = self.dp_rank
        coordinator.connect(self.input_queue.put_nowait, self._take_wave_messages)

    def turn(self) -> None:
        """While others wait for an idle rank, time passes, and so its messages arrive."""
        group, before = self.dp_group, self.dp_group.collectives
        super().turn()
        while group.collectives == before and group.member.is_awaited():
            while self.input_queue.empty() and self._coordinator.hurry():
                pass
            if self.input_queue.empty():
                return
            super().turn()

    def _take_wave_messages(self) -> list[EngineCoreOutputs]:
        queue = self.output_queue.queue
        taken = [message for to, message in queue if to == _TO_THE_COORDINATOR]
        for message in taken:
            message.engine_index = self.engine_index
        for _ in range(len(queue) if taken else 0):
            if (entry := queue.popleft())[0] != _TO_THE_COORDINATOR:
                queue.append(entry)
        return taken

    def _init_data_parallel(self, config: VllmConfig) -> None:
        self.dp_rank = config.parallel_config.data_parallel_rank
        self.dp_size = config.parallel_config.data_parallel_size

    def _perform_handshakes(self, *arguments: Any) -> AbstractContextManager[EngineZmqAddresses]:
        """An address, though never opened, tells the core that there is a coordinator."""
        return nullcontext(EngineZmqAddresses(inputs=[], outputs=[], coordinator_output=""))
