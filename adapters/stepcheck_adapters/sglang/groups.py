"""Process groups for ranks that share one process."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from sglang.srt.arg_groups.fields.parallel import Parallel
from sglang.srt.distributed.utils import all_gather_single
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.managers.scheduler_components import dp_attn
from sglang.srt.runtime_context import get_parallel, get_server_args

from stepcheck_spec.errors import AdapterError

Gather = Callable[[str, torch.Tensor], list[torch.Tensor]]
"""Enters the named collective, and returns every rank's tensor."""

_ProcessGroup: Any = dist.ProcessGroup  # Its stubs describe the C++ class, not what Python calls.
_GROUPS = [name for name in vars(Parallel) if name.endswith("_group")]
_SPANNING = ("world_group", "tp_group", "moe_tp_group")
_REDUCTIONS: dict[str, Any] = {"SUM": torch.sum, "MIN": torch.amin, "MAX": torch.amax}
_RANKS = dist.distributed_c10d._world.pg_group_ranks
"""Where torch looks up the members of a group."""


class _Backend(_ProcessGroup):
    """What `torch.distributed` calls in place of gloo. A collective is over when it returns."""

    def __init__(self, rank: int, size: int, gather: Gather) -> None:
        super().__init__(rank, size)
        self._gather = gather

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, options: Any) -> None:
        output.copy_(torch.cat(self._gather("all-gather", own)))

    def broadcast(self, tensors: list[torch.Tensor], options: Any) -> None:
        tensors[0].copy_(self._gather("broadcast", tensors[0])[options.rootRank])

    def allreduce(self, tensors: list[torch.Tensor], options: Any) -> None:
        reduce = _REDUCTIONS.get(options.reduceOp.op.name) or self._refuse()
        tensors[0].copy_(reduce(torch.stack(self._gather("all-reduce", tensors[0])), 0))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise AdapterError(
            "The SGLang adapter has only these collectives: all_gather_single, broadcast, "
            "and all_reduce with SUM, MIN or MAX"
        )

    allgather = barrier = gather = reduce = scatter = send = recv = _refuse


class Group:
    """Stands in for a `GroupCoordinator`."""

    device = "cpu"
    is_first_rank = is_last_rank = True  # Asked only of the pipeline, which has one stage.

    def __init__(self, rank: int, ranks: list[int], gather: Gather) -> None:
        self.rank, self.ranks, self.first_rank = rank, ranks, ranks[0]
        self.rank_in_group, self.world_size = ranks.index(rank), len(ranks)
        self.active_ranks = self.active_ranks_cpu = torch.ones(len(ranks), dtype=torch.int32)
        self.cpu_group = self.device_group = _Backend(self.rank_in_group, len(ranks), gather)
        _RANKS[self.cpu_group] = {member: index for index, member in enumerate(ranks)}


def join(rank: int, size: int, gather: Gather) -> None:
    """Give the current context its groups. Each rank has the whole of its attention to itself."""
    everyone = Group(rank, list(range(size)), gather)
    alone = Group(rank, [rank], lambda name, own: [own])
    groups = {name: everyone if name in _SPANNING else alone for name in _GROUPS}
    get_parallel().override_permanently(**groups)
    initialize_dp_attention(get_server_args())


def leave() -> None:
    """Let torch forget the two groups of the current context."""
    for name in ("world_group", "pp_group"):
        _RANKS.pop(getattr(get_parallel(), name).cpu_group, None)


# Beyond two ranks it builds an all-gather from other collectives, which need a default group.
dp_attn.exchange_sync_rows = all_gather_single
