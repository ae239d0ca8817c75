"""The adapter, which is a client of `ContinuousBatchingManager` and turns its loop by hand."""

from bisect import bisect
from typing import Any, ClassVar
from unittest.mock import patch

import transformers
from attrs import evolve
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING

from stepcheck_adapters.api_drift import calling
from stepcheck_adapters.transformers import layers
from stepcheck_adapters.transformers.device import as_accelerator, on_the_cpu
from stepcheck_adapters.transformers.known import KNOWN
from stepcheck_adapters.transformers.model import BYTES_PER_TOKEN, Model
from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Feature, Finish, Output, Request, Step

RELEASE = f"transformers {transformers.__version__}"

_GREEDY = GenerationConfig(do_sample=False)


class _Id(str):
    """A request's id, with what its client remembers.

    A cancelled request reports no end, and may still report a token. So no table of the adapter's
    could tell when to forget it, whereas this goes when the engine lets go of the id.
    """

    stop_token: int | None = None
    reported: int = 0


class Transformers(Engine):
    """The installed transformers. To check a scheduler of your own, set `scheduler_cls`."""

    scheduler_cls: ClassVar[type | None] = None
    """A subclass of `Scheduler`, to use whatever the option `scheduler_type` says."""

    profile = Profile(
        features={
            Feature.ABORT,
            Feature.STOP_TOKEN,
            Feature.CHUNKED_PREFILL,
            Feature.PREFIX_CACHE,
            Feature.OVERLAP,
            Feature.OVERSIZE,
            Feature.SOAK,
            Feature.SLIDING_WINDOW,
        },
        promises={"no-growth", "window-release"},
        options={
            "scheduler_type": ("fifo", "prefill_first"),
            "safety_margin": (0.0, 0.15, 0.4),
            "max_blocks_per_request": (0, 2, 32),
            "offload_blocks": (0, 2, 16),
            "pad_inputs": (False, True),
            "streaming": (True, False),
        },
        known=KNOWN,
        defaults={"overlap": 1, "prefix_cache": True},  # With flash attention.
        tried_on={"transformers": ("5.27.1",)},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        config = evolve(
            config,
            max_batch_requests=min(config.max_batch_requests, config.max_batch_tokens),
            block_size=max(config.block_size, 4),
            chunked_prefill=True,
            overlap=min(config.overlap, 1),
        )
        return evolve(config, caches=layers.fit_caches(config))

    @classmethod
    def largest_request(cls, config: Config) -> int:
        """It promises to serve whatever an empty pool holds."""
        lengths = range(1, config.max_model_len + 1)
        return bisect(lengths, config.num_blocks, key=lambda size: layers.sectors_for(config, size))

    @calling(RELEASE)
    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self._refusals: list[Output] = []
        self._bootstrapping = config.overlap > 0
        model = Model(executor, config)
        self.manager = ContinuousBatchingManager(model, _GREEDY, _batching_config(config))
        # Start-up has just turned off block tables and padding, for want of a GPU.
        table_width = config.options.get("max_blocks_per_request", 0)
        self.manager.continuous_batching_config.max_blocks_per_request = table_width
        with as_accelerator(), _scheduling_with(self.scheduler_cls):
            processor = self.manager._get_batch_processor()
        processor.model_runner.pad_inputs = config.options.get("pad_inputs", False)
        self.manager.batch_processor, self.manager.current_batch = processor, 0
        model.attach(processor)

    @calling(RELEASE)
    def submit(self, request: Request) -> None:
        config, length = self.config, len(request.prompt) + request.max_tokens
        pool_holds_more = layers.sectors_for(config, config.max_model_len + 1) <= config.num_blocks
        if length > config.max_model_len and pool_holds_more:
            # The engine's only limit is its pool. A lower one is for its client to enforce.
            self._refusals.append(Output(request.id, finish=Finish.REJECTED))
            return
        id = _Id(request.id)
        id.stop_token = request.stop_token
        self.manager.add_request(
            list(request.prompt),
            request_id=id,
            max_new_tokens=request.max_tokens,
            eos_token_id=request.stop_token,
            streaming=config.options.get("streaming", True),
        )

    @calling(RELEASE)
    def abort(self, request_id: str) -> None:
        self.manager.cancel_request(request_id)

    @calling(RELEASE)
    @on_the_cpu
    def step(self) -> Step:
        manager, processor = self.manager, self.manager.batch_processor
        manager._wake_up_loop.set()  # Or an idle turn would sleep.
        self._bootstrapping &= manager._generation_loop_body(processor, self._bootstrapping)
        outputs, self._refusals = self._refusals, []
        outputs += [_output(result) for result in iter(manager.get_result, None)]
        return Step(outputs, _free_blocks(processor.cache), _held_back(processor.scheduler))


def _output(result: Any) -> Output:
    """A result has all the tokens so far, and no finish reason."""
    id, tokens = result.request_id, result.generated_tokens
    new, id.reported = tokens[id.reported :], len(tokens)
    if result.error is not None:
        return Output(str(id), new, Finish.REJECTED)
    reason = Finish.STOP if tokens[-1:] == [id.stop_token] else Finish.LENGTH
    return Output(str(id), new, reason if result.is_finished() else None)


def _batching_config(config: Config) -> Any:
    offloaded_tokens = config.options.get("offload_blocks", 0) * config.block_size
    return ContinuousBatchingConfig(
        page_size=config.block_size,
        num_sectors=config.num_blocks,
        max_batch_tokens=config.max_batch_tokens,
        max_requests_per_batch=config.max_batch_requests,
        max_blocks_per_request=0,
        allow_block_sharing=config.prefix_cache,
        use_async_batching=config.overlap > 0,
        use_cuda_graph=False,
        scheduler_type=config.options.get("scheduler_type", "fifo"),
        safety_margin=config.options.get("safety_margin"),
        cpu_offload_space=offloaded_tokens * BYTES_PER_TOKEN / 2**30,
        seed=0,
    )


def _scheduling_with(scheduler: type | None) -> Any:
    replaced = dict.fromkeys(SCHEDULER_MAPPING, scheduler) if scheduler else {}
    return patch.dict(SCHEDULER_MAPPING, replaced)


def _free_blocks(cache: Any) -> list[int] | None:
    """Only where a sector is one block. Otherwise fragmentation would look like a leak."""
    pool, allocators = cache.pool, cache.cache_allocators.values()
    if any(each.blocks_per_sector > 1 for each in allocators):
        return None
    idle = (
        pool.count_free_blocks(each.index) + len(each.ledger.cached_blocks) for each in allocators
    )
    return [pool.num_free_sectors + sum(idle)]


def _held_back(scheduler: Any) -> dict[str, str]:
    """After a preemption the scheduler admits nobody for a while."""
    waiting = scheduler.waiting_requests if scheduler.block_new_requests else ()
    return dict.fromkeys(map(str, waiting), "block_new_requests")
