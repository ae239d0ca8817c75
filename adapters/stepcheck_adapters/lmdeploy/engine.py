"""The adapter: it plays lmdeploy's server, with one task and one `EngineInstance` per request."""

import asyncio
from collections.abc import Coroutine
from typing import Any

import torch
from lmdeploy.messages import GenerationConfig, ResponseType

from stepcheck_adapters.api_drift import calling
from stepcheck_adapters.lmdeploy import start_up
from stepcheck_adapters.lmdeploy.event_loop import SteppedLoop
from stepcheck_adapters.lmdeploy.known import KNOWN
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Output, Request, Step

_FIRST_ADAPTER = "unused"
"""With none at start-up, the engine would put no adapter ids in its first batches."""
_FINISHES = {ResponseType.CANCEL: "aborted", ResponseType.INPUT_LENGTH_ERROR: "rejected"}


class LMDeploy(Engine):
    profile = Profile(
        features={
            "abort",
            "stop_token",
            "several_stop_tokens",
            "prefix_cache",
            "namespace",
            "oversize",
            "pause",
            "cache_reset",
            "soak",
        },
        promises={"no-growth", "no-token-after-abort"},
        options=start_up.OPTIONS,
        patience=48,
        known=KNOWN,
        defaults={"prefix_cache": False, "overlap": 1},
        tried_on={"lmdeploy": ["0.18.0"]},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        return start_up.fit(config)

    @classmethod
    def largest_request(cls, config: Config) -> int:
        return start_up.longest_session(config)

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self.loop = SteppedLoop()
        with calling("lmdeploy"):
            self.engine = start_up.build_engine(config, executor, self.loop, _FIRST_ADAPTER)
        self.tasks: list[asyncio.Task[None]] = []
        self.instances: dict[str, Any] = {}
        self.outputs: list[Output] = []
        self.sleeping: asyncio.Task[None] | None = None
        self.turned_away: dict[str, Request] = {}
        """A sleeping server takes no requests, so their clients try again when it has woken."""
        self._spawn(self._run_engine())

    def submit(self, request: Request) -> None:
        if len(request.prompt) >= self.config.max_model_len:  # as the server checks
            self.outputs.append(Output(request.id, finish="rejected"))
        elif self.sleeping:
            self.turned_away[request.id] = request
        else:
            with calling("lmdeploy"):
                adapters = self.engine.adapter_manager.adapter_id_map
                adapters.setdefault(request.namespace, len(adapters))  # as if it had been loaded
                instance = self.instances[request.id] = self.engine.create_instance()
            self._spawn(self._stream(instance, request))

    def abort(self, request_id: str) -> None:
        self.turned_away.pop(request_id, None)
        if instance := self.instances.get(request_id):
            self._spawn(instance.async_cancel(request_id))

    def pause(self, mode: str) -> bool:
        if mode == "abort":
            self.sleeping = self._spawn(self._sleep())
        return mode == "abort"

    def reset_cache(self) -> bool:
        """There is no call for it, but to sleep is to lose all KV."""
        return self._is_asleep()

    def resume(self) -> None:
        self.sleeping = None
        with calling("lmdeploy"):
            self.engine.wakeup()
        while self.turned_away:
            self.submit(self.turned_away.pop(next(iter(self.turned_away))))

    def step(self) -> Step:
        with calling("lmdeploy"), torch.inference_mode():
            self.loop.step()
            for task in filter(asyncio.Task.done, self.tasks):
                task.result()
            free = self._free_blocks()
        self.tasks = [task for task in self.tasks if not task.done()]
        outputs, self.outputs = self.outputs, []
        return Step(outputs, free_blocks=free, paused_ranks=[0] if self._is_asleep() else [])

    def close(self) -> None:
        self.loop.set_exception_handler(lambda *_: None)  # A step has raised the first of them.
        self.loop.shut_down()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self.tasks.append(self.loop.create_task(work))
        return self.tasks[-1]

    def _free_blocks(self) -> list[int] | None:
        """The engine's count, where it can be held against the requests' full lengths.

        It leaves out blocks that are only cached. And an open request has blocks for its next
        `prefill_interval` tokens, even if that is further than it can ever get.
        """
        looks_past_the_end = self.engine.engine_config.prefill_interval > self.config.overlap + 1
        if self.config.prefix_cache or (looks_past_the_end and self.instances):
            return None
        return [self.engine.scheduler.block_manager.get_num_free_gpu_blocks()]

    def _is_asleep(self) -> bool:
        return self.sleeping is not None and self.sleeping.done()

    async def _run_engine(self) -> None:
        """`Engine.wait_tasks` would swallow the exception that ends the loop."""
        await self.engine.req_manager.create_loop_task()
        raise RuntimeError("the engine's loop has ended")

    async def _sleep(self) -> None:
        """As the server's `AsyncEngine.sleep`."""
        await asyncio.gather(*(each.async_cancel(id) for id, each in self.instances.items()))
        await self.engine.sleep()

    async def _stream(self, instance: Any, request: Request) -> None:
        """The request's id names its session."""
        stops = [request.stop_token, *request.stop_tokens, *self.config.stop_tokens]
        settings = GenerationConfig(
            max_new_tokens=request.max_tokens,
            stop_token_ids=[token for token in stops if token is not None],
            top_k=1,
            random_seed=0,
        )
        async for answer in instance.async_stream_infer(
            request.id, list(request.prompt), settings, adapter_name=request.namespace
        ):
            finish = _finish(answer, settings.stop_token_ids)
            self.outputs.append(Output(request.id, answer.token_ids, finish))
        del self.instances[request.id]


def _finish(answer: Any, stop_tokens: list[int]) -> str | None:
    """The engine does not say why a request finished. As in the server, the last token does."""
    if answer.status is ResponseType.SUCCESS:
        return None
    if answer.status is ResponseType.FINISH:
        return "stop" if answer.token_ids and answer.token_ids[-1] in stop_tokens else "length"
    if answer.status not in _FINISHES:
        raise RuntimeError(f"the engine answered {answer.status.name}")
    return _FINISHES[answer.status]
