"""vLLM's engine core process, without its sockets, turned one loop at a time."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext, suppress
from types import SimpleNamespace
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.engine import EngineCoreOutput, core
from vllm.v1.engine.utils import EngineZmqAddresses

from stepcheck_adapters.vllm.executor import ModelExecutor

# A core that lives for milliseconds must not freeze the heap, which is slow and would leak it.
# Nor need it sleep after an empty step, since there is no transfer thread to wait for.
core.freeze_gc_heap = lambda: None
core.time = SimpleNamespace(**vars(time) | {"sleep": lambda seconds: None})


class Core(core.EngineCoreProc):
    """The adapter fills `input_queue` and empties `output_queue`, as the socket threads would."""

    def __init__(self, config: VllmConfig, executor: ModelExecutor) -> None:
        super().__init__(config, True, "", lambda _: executor, False)
        self.process_input_queue_block = False
        self._turns = iter([False])
        self._pausing: list[Future[None] | None] = []
        """During a pause, what `pause_scheduler` returned: None if it had completed at once."""

    def turn(self) -> None:
        """Run the body of the busy loop once."""
        self._turns = iter([True, False])
        with suppress(SystemExit):
            self.run_busy_loop()

    def begin_pause(self, mode: str) -> None:
        self._process_input_queue()  # A pause waits its turn behind earlier messages.
        self._pausing = [self.pause_scheduler(mode, clear_cache=False)]

    def has_paused(self) -> bool:
        """Raises what the pause has raised, as it would reach the client."""
        return any(each is None or (each.done() and not each.result()) for each in self._pausing)

    def end_pause(self) -> None:
        self._process_input_queue()
        self._pausing = []
        self.resume_scheduler()

    def take_outputs(self) -> Iterator[EngineCoreOutput]:
        while not self.output_queue.empty():
            _, message = self.output_queue.get_nowait()
            yield from message.outputs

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
