"""What would be one scheduler process: a `Scheduler`, in its own event loop, in a greenlet.

SGLang keeps its config in a process-wide context. Each rank has its own, which is current only
while the rank runs. So any number of configs and ranks can share a process.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import zmq  # type: ignore[import-not-found, unused-ignore]
from greenlet import getcurrent, greenlet
from sglang.srt.distributed import bootstrap
from sglang.srt.managers import scheduler as scheduler_module
from sglang.srt.managers.io_struct import ContinueGenerationReqInput, PauseGenerationReqInput
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.managers.scheduler_components import gc_controller, ipc_channels
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.model_executor import model_runner
from sglang.srt.model_executor.model_runner_components import attention_backend_setup
from sglang.srt.runtime_context import SpawnRanks, create_context, use_context
from sglang.srt.server_args import PortArgs, ServerArgs

from stepcheck_adapters.lockstep import Member
from stepcheck_adapters.sglang import groups
from stepcheck_adapters.sglang.media import Encoder
from stepcheck_adapters.sglang.runner import Runner
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config

_AMPLE_GIB = 1024
_unpinned = patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor)
"""A decode pins its mask of checkpoints, which takes a GPU."""


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _ample_memory(configurator: Any, *measured: Any) -> int:
    """In bytes. The measurement is also where the states are divided among the ranks."""
    if configurator.mambaish_config is not None:
        configurator._handle_max_mamba_cache(_AMPLE_GIB)
    return _AMPLE_GIB << 30


_STAND_INS = (
    (model_runner, "ModelRunner", Runner),
    (KVCacheConfigurator, "_profile_available_bytes", _ample_memory),
    (scheduler_module, "get_available_gpu_memory", lambda *_, **__: 0.0),
    # It imports the kernels of every kind of state. `States` builds the one backend that it needs.
    (attention_backend_setup, "attn_backend_wrapper", lambda runner, backend: backend),
    (bootstrap, "init_parallel_runtime", _nothing),
    (ipc_channels, "get_zmq_socket", lambda context, kind, endpoint, bind: endpoint),
    (scheduler_module, "create_scheduler_watchdog", _nothing),
    (scheduler_module, "create_load_snapshot_writer", _nothing),
    (
        scheduler_module,
        "GCController",
        lambda **_: gc_controller.GCController(freeze_on_idle_secs=0),
    ),
)


@contextmanager
def starting() -> Iterator[None]:
    """While schedulers start, replace what would reach beyond this process, or outlive them."""
    with ExitStack() as stack:
        for module, name, stand_in in _STAND_INS:
            stack.enter_context(patch.object(module, name, stand_in))
        yield


class _Socket:
    """Both of a scheduler's sockets. Each turn of its loop begins by emptying the first."""

    def __init__(self, wait: Callable[[], object]) -> None:
        self.inbox: deque[Any] = deque()
        self.outbox: list[Any] = []
        self._wait = wait
        self._emptied = True

    def recv_pyobj(self, flags: int) -> Any:
        if self._emptied:
            self._wait()
        self._emptied = not self.inbox
        if self._emptied:
            raise zmq.Again
        return self.inbox.popleft()

    def send_pyobj(self, message: Any, flags: int, protocol: int) -> None:
        self.outbox.append(message)


class Rank:
    """The first `turn` builds the scheduler, and each later one is a turn of its event loop."""

    scheduler: Scheduler

    def __init__(
        self,
        scheduler_cls: type,
        config: Config,
        arguments: ServerArgs,
        executor: Executor,
        member: Member,
    ) -> None:
        place = SpawnRanks(member.rank, member.rank if arguments.tp_size > 1 else None, gpu_id=0)
        self._context = create_context(arguments, role="scheduler", ranks=place)
        self._member = member
        self._encoder = Encoder(config)
        self._process = greenlet(lambda _: self._live(scheduler_cls, arguments, executor))
        self.socket = _Socket(wait=lambda: self._pause(None))

    def _live(self, scheduler_cls: type, arguments: ServerArgs, executor: Executor) -> None:
        groups.join(self._member.rank, arguments.tp_size, lambda *ballot: self._pause(ballot))
        try:
            # An address is passed through `get_zmq_socket` as it is, so it may be the socket.
            ports = PortArgs(self.socket, self.socket, self.socket, 0, "", None, None)
            self.scheduler = scheduler_cls(arguments, ports)
            runner = self.scheduler.tp_worker.model_runner
            runner.executor, runner.encoder = executor, self._encoder
            self.scheduler.run_event_loop()
        finally:
            groups.leave()

    def _pause(self, ballot: tuple[str, torch.Tensor] | None) -> Any:
        """Hand back to `turn`: in a collective or, with None, at the start of the next turn."""
        assert self._process.parent is not None
        return self._process.parent.switch(ballot)

    def turn(self) -> None:
        reply = None
        while ballot := self._resume(self._process.switch, reply):
            name, tensor = ballot
            reply = self._member.all_gather(name, tensor.clone())

    @_unpinned
    def _resume(self, resume: Callable[..., Any], *arguments: Any) -> Any:
        self._process.parent = getcurrent()
        with use_context(self._context), self._encoder.current(), torch.no_grad():
            return resume(*arguments)

    def flush_cache(self, *, retract: bool) -> bool:
        """As if the messages for this were the first of the next turn."""
        with use_context(self._context), self._encoder.current():
            if retract:
                self.scheduler.pause_generation(PauseGenerationReqInput(mode="retract"))
            flushed: bool = self.scheduler.flush_cache(empty_cache=False)
            if retract:
                resume = ContinueGenerationReqInput(torch_empty_cache=False)
                self.scheduler.continue_generation(resume)
        return flushed

    def free_blocks(self) -> list[int]:
        """In each pool. What the radix cache could evict counts as free."""
        scheduler = self.scheduler
        with use_context(self._context):
            if scheduler.is_hybrid_swa or scheduler.is_hybrid_ssm:
                return _free_in_both_pools(scheduler)
            free = scheduler.token_to_kv_pool_allocator.available_size()
            return [int(free + scheduler.tree_cache.evictable_size()) // int(scheduler.page_size)]

    def close(self) -> None:
        self._resume(self._process.throw)


def _free_in_both_pools(scheduler: Scheduler) -> list[int]:
    stats, page = scheduler.pool_stats_observer.get_pool_stats(), scheduler.page_size
    full = (stats.full_available_size + stats.full_evictable_size) // page
    if stats.windows:
        return [
            full,
            *((each.available_size + each.evictable_size) // page for each in stats.windows),
        ]
    return [full, stats.mamba_available_size + stats.mamba_evictable_size]
