"""The process group of ranks that share one process."""

from typing import Any

import torch
from attrs import define
from torch.distributed import ReduceOp
from vllm.config import parallel

from stepcheck_adapters.lockstep import Member
from stepcheck_spec.errors import AdapterError


def _all_reduce(tensor: torch.Tensor, group: Any, timeout: object = None) -> torch.Tensor:
    torch.distributed.all_reduce(tensor, group=group)
    return tensor


# Newer releases build this sum from sends and receives. Plain torch gives the same result.
parallel.cpu_all_reduce_ = _all_reduce


class _Done:
    def wait(self, timeout: object = None) -> bool:
        return True


@define(eq=False)
class ProcessGroup:
    """As much of torch's process group, and of vLLM's wrapper, as the ranks use."""

    member: Member
    ranks: int
    collectives: int = 0
    """How many this rank has entered."""

    @property
    def cpu_group(self) -> "ProcessGroup":
        return self

    def cpu_all_reduce_(self, tensor: torch.Tensor) -> None:
        tensor.copy_(self._gather("batch-sizes", tensor).sum(0))

    def size(self) -> int:
        return self.ranks

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> _Done:
        takes_the_most = options.reduceOp == ReduceOp.MAX
        if not takes_the_most and options.reduceOp != ReduceOp.SUM:
            raise AdapterError(f"The adapter has no all-reduce with {options.reduceOp}")
        (tensor,) = tensors
        name = "all-reduce-max" if takes_the_most else "all-reduce"
        values = self._gather(name, tensor)
        tensor.copy_(values.amax(0) if takes_the_most else values.sum(0))
        return _Done()

    def _gather(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        self.collectives += 1
        return torch.stack(self.member.all_gather(name, tensor.clone()))
