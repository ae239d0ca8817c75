"""Which configs DeepInfer accepts, and how to say one in its terms."""

import os
from typing import Any

from attrs import evolve
from deepinfer.config import CacheConfig, ModelConfig, ParallelConfig, SchedulerConfig

from stepcheck_adapters.deepinfer.stand_ins import envs
from stepcheck_spec.engine import Engine
from stepcheck_spec.records import Config, Scalar

OPTIONS: dict[str, tuple[Scalar, ...]] = {
    "prefill_attempt_interval": (1, 2, 3, 5, envs.DEEPINFER_PREFILL_ATTEMPT_INTERVAL),
    "prefill_any_attempt_interval": (1, 2, 4, 7, envs.DEEPINFER_PREFILL_ANY_ATTEMPT_INTERVAL),
}
"""Fields of `SchedulerConfig`. One that is left out is 1, so that a short scenario has votes."""


def lookahead(config: Config) -> int:
    """How far rows may run past the length that DeepInfer serves."""
    return 2 * config.draft_tokens + (config.draft_tokens + 1 if config.overlap else 0)


def served_length(config: Config) -> int:
    """DeepInfer's `max_model_len`. Ours is its `runtime_max_model_len`."""
    return config.max_model_len - lookahead(config)


def largest_request(config: Config) -> int:
    return min(Engine.largest_request(config), served_length(config))


def _longest_for_pool(config: Config) -> int:
    return int(config.block_size * (config.num_blocks + 1) * 0.8)


def fit(config: Config) -> Config:
    """Meet DeepInfer's start-up checks, and leave room for a request of two tokens."""
    decode = 1 + config.draft_tokens
    # A decode takes at most one new block. DeepInfer does not check that, as its blocks hold 128.
    config = evolve(
        config, block_size=max(config.block_size, decode), overlap=min(config.overlap, 1)
    )
    shortest = 2 + lookahead(config)
    while _longest_for_pool(config) < shortest:
        config = evolve(config, num_blocks=config.num_blocks + 1)
    budget = max(config.max_batch_tokens, config.block_size, 1 if config.chunked_prefill else 2)
    length = min(max(config.max_model_len, shortest), _longest_for_pool(config))
    return evolve(
        config,
        max_batch_tokens=budget,
        max_batch_requests=min(config.max_batch_requests, budget // decode),
        max_model_len=length if config.chunked_prefill else min(length, budget + lookahead(config)),
    )


def engine_configs(config: Config, rank: int) -> tuple[Any, Any, Any, Any]:
    """The arguments of one rank's `LLMEngine`. It takes overlap and drafts from the process."""
    envs.DEEPINFER_ZERO_OVERHEAD_SCHEDULING = config.overlap > 0
    envs.DEEPINFER_USE_NEXTN_DECODE = config.draft_tokens
    os.environ["DEEPINFER_USE_NEXTN_DECODE"] = str(config.draft_tokens)  # For the C++ side.
    limits = {
        "max_num_batched_tokens": config.max_batch_tokens,
        "max_num_seqs": config.max_batch_requests,
        "max_model_len": served_length(config),
    }
    model = ModelConfig("", "", trust_remote_code=False, load_format="dummy", seed=0, **limits)
    parallel = ParallelConfig(
        data_parallel_size=config.ranks,
        context_parallel_size=1,
        expert_parallel_size=1,
        engram_parallel_size=0,
        engine_rank=rank,
        engine_group_rank=0,
    )
    options = {name: values[0] for name, values in OPTIONS.items()} | dict(config.options)
    scheduler = SchedulerConfig(chunked_prefill=config.chunked_prefill, **limits, **options)
    return model, _cache_config(config), parallel, scheduler


def _cache_config(config: Config) -> Any:
    """With the sizes that profiling a GPU would fill in. Block 0 and state 0 are reserved."""
    cache = CacheConfig(config.block_size, gpu_memory_utilization=1.0)
    cache.num_gpu_blocks = config.num_blocks + 1
    cache.num_state_seqs = int(config.max_batch_requests * envs.DEEPINFER_NUM_STATE_SLOTS_RATIO) + 1
    cache.bytes_of_state_per_seqs = 1
    return cache
