"""vLLM's engine core process, without its sockets, turned one loop at a time."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs, core
from vllm.v1.engine import EngineCoreRequestType as Message
from vllm.v1.engine.utils import EngineZmqAddresses

from stepcheck_adapters.vllm.executor import ModelExecutor
from stepcheck_adapters.vllm.request_state import PlanError


class _AtOnce(threading.Thread):
    """The core's threads would serve its sockets, and here return at once."""

    def start(self) -> None:
        self.run()


# A core that lives for milliseconds must not freeze the heap, which is slow and would leak it.
# Nor need it sleep after an empty step, since there is no transfer thread to wait for.
core.freeze_gc_heap = lambda: None
core.threading = SimpleNamespace(**vars(threading) | {"Thread": _AtOnce})
core.time = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})


class Core(core.EngineCoreProc):
    """The adapter fills `input_queue` and empties `output_queue`, as the socket threads would."""

    def __init__(self, config: VllmConfig, executor: ModelExecutor) -> None:
        super().__init__(config, True, "", lambda _: executor, True)
        executor.let_messages_in = self.let_messages_in
        self._late: list[tuple[Message, Any]] = []
        self.process_input_queue_block = False
        self._turns = iter([False])
        self._pausing: list[Future[None] | None] = []
        """During a pause, what `pause_scheduler` returned: None if it had completed at once."""

    def send(self, kind: Message, content: Any, late: bool = False) -> None:
        """A `late` message arrives during the next forward pass. None overtakes another."""
        self._late.append((kind, content))
        if not late:
            self.let_messages_in()

    def let_messages_in(self) -> bool:
        """Returns whether the core has any to handle."""
        for kind, content in self._late:
            if kind is Message.ABORT:  # It goes into both queues.
                self.aborts_queue.put_nowait(content)
            self.input_queue.put_nowait((kind, content))
        self._late.clear()
        return not self.input_queue.empty()

    def catch_up(self) -> None:
        """For a call, which waits its turn behind earlier messages."""
        self.let_messages_in()
        self._process_input_queue()

    def turn(self) -> None:
        """Run the body of the busy loop once."""
        self._turns = iter([True, False])
        with suppress(SystemExit):
            self.run_busy_loop()

    def reset_for_new_weights(self, preempt: bool) -> bool:
        """What `_reset_caches` does, with a choice of whether to preempt."""
        has_a_connector = self.vllm_config.kv_transfer_config is not None
        try:
            done = self.reset_prefix_cache(preempt, reset_connector=has_a_connector)
        except RuntimeError as error:  # The client gets the error, and the core goes on.
            if not (has_a_connector and "Failed to reset" in str(error)):
                raise
            return False
        if done:
            self.reset_encoder_cache()
        return bool(done)

    def begin_pause(self, mode: str) -> None:
        self.catch_up()
        self._pausing = [self.pause_scheduler(mode, clear_cache=False)]

    def has_paused(self) -> bool:
        """Raises what the pause has raised, as it would reach the client."""
        return any(each is None or (each.done() and not each.result()) for each in self._pausing)

    def end_pause(self) -> None:
        self.catch_up()
        self._pausing = []
        self.resume_scheduler()

    def take_outputs(self) -> Iterator[EngineCoreOutputs]:
        while not self.output_queue.empty():
            yield self.output_queue.get_nowait()[1]

    def check_the_worker(self) -> None:
        """What it keeps for a request that has ended is freed only if some plan says so."""
        scheduler = self.scheduler
        if not isinstance(scheduler, Scheduler):
            return
        for id in self.model_executor.worker.held():
            if id not in scheduler.requests and id not in scheduler.finished_req_ids:
                raise PlanError(f"{id} has ended, and no plan has told the worker to drop it")

    def free_blocks(self) -> int:
        return int(self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks())

    def _handle_shutdown(self) -> bool:
        """The busy loop's condition."""
        return next(self._turns)

    def _perform_handshakes(self, *arguments: Any) -> AbstractContextManager[EngineZmqAddresses]:
        return nullcontext(EngineZmqAddresses(inputs=[], outputs=[]))

    def process_input_sockets(self, *arguments: Any) -> None:
        *_, ready = arguments
        ready.set()

    def process_output_sockets(self, *arguments: Any) -> None:
        pass
