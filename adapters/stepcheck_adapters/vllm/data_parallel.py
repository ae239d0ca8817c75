"""vLLM's data-parallel busy loop, with every rank in one process."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from attrs import frozen
from torch.distributed import ReduceOp
from vllm.config import VllmConfig, parallel
from vllm.v1.engine import EngineCoreRequestType as Message
from vllm.v1.engine import core
from vllm.v1.engine.utils import EngineZmqAddresses

from stepcheck_adapters.lockstep import Member
from stepcheck_adapters.vllm.core import Core
from stepcheck_adapters.vllm.executor import ModelExecutor
from stepcheck_spec.errors import AdapterError


def _all_reduce(tensor: torch.Tensor, group: Any, timeout: object = None) -> torch.Tensor:
    torch.distributed.all_reduce(tensor, group=group)
    return tensor


# Newer releases build this sum from sends and receives. Plain torch gives the same result.
parallel.cpu_all_reduce_ = _all_reduce


class _Done:
    def wait(self, timeout: object = None) -> bool:
        return True


@frozen
class ProcessGroup:
    """As much of torch's process group as the busy loop uses."""

    member: Member
    ranks: int

    def size(self) -> int:
        return self.ranks

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> _Done:
        takes_the_most = options.reduceOp == ReduceOp.MAX
        if not takes_the_most and options.reduceOp != ReduceOp.SUM:
            raise AdapterError(f"The adapter has no all-reduce with {options.reduceOp}")
        (tensor,) = tensors
        name = "all-reduce-max" if takes_the_most else "all-reduce"
        values = torch.stack(self.member.all_gather(name, tensor.clone()))
        tensor.copy_(values.amax(0) if takes_the_most else values.sum(0))
        return _Done()


class DataParallelCore(Core, core.DPEngineCoreProc):
    """A rank that runs dummy batches for as long as any other has work."""

    def __init__(self, config: VllmConfig, executor: ModelExecutor, group: ProcessGroup) -> None:
        self.dp_group = group
        super().__init__(config, executor)

    def wake(self) -> None:
        """Start a wave, as the coordinator does. It has no latency here."""
        self.input_queue.put_nowait((Message.START_DP_WAVE, (self.current_wave, None)))

    def _init_data_parallel(self, config: VllmConfig) -> None:
        self.dp_rank = config.parallel_config.data_parallel_rank
        self.dp_size = config.parallel_config.data_parallel_size

    def _perform_handshakes(self, *arguments: Any) -> AbstractContextManager[EngineZmqAddresses]:
        """An address, though never opened, tells the core that there is a coordinator."""
        return nullcontext(EngineZmqAddresses(inputs=[], outputs=[], coordinator_output=""))
