"""From a `Config` to lmdeploy's own `Engine`, built by its own constructor."""

import gc
from operator import attrgetter
from pathlib import Path
from typing import Any
from unittest.mock import patch

from attrs import evolve
from lmdeploy.messages import PytorchEngineConfig
from lmdeploy.pytorch import envs
from lmdeploy.pytorch.engine import engine
from lmdeploy.pytorch.paging import prefill_scheduler
from lmdeploy.pytorch.paging.block_manager import base_block_manager
from lmdeploy.pytorch.paging.block_trie import kv_lifecycle
from lmdeploy.pytorch.strategies.ar import sequence

from stepcheck_adapters.lmdeploy.event_loop import LoopTime, SteppedLoop
from stepcheck_adapters.lmdeploy.worker import Agent, Device
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config, Scalar

SMALLEST_BLOCK = 16
"""A block is made of the kernel's blocks, whose size is this or a higher power of two."""
_RESERVED_BLOCKS = 1
_FEWEST_BLOCKS = 2
"""Beside the reserved one. Start-up refuses to size a smaller pool."""
_ANY_FOLDER = str(Path(__file__).parent)
"""A model or an adapter whose path exists is not downloaded. Nothing is read from it."""

OPTIONS: dict[str, list[Scalar]] = {
    "prefill_interval": [1, 2, 16],
    "small_kernel_blocks": [False, True],
    "ttft_policy": ["size", "fifo"],
    "ttft_short_turns": [1, 3],
}


def fit(config: Config) -> Config:
    """lmdeploy's budget is for prefills, so only the seats keep a decode batch within it."""
    return evolve(
        config,
        max_batch_requests=min(config.max_batch_requests, config.max_batch_tokens),
        block_size=-(-config.block_size // SMALLEST_BLOCK) * SMALLEST_BLOCK,
        num_blocks=max(config.num_blocks, _FEWEST_BLOCKS),
        chunked_prefill=True,
        overlap=1,
    )


def longest_session(config: Config) -> int:
    """As in `Engine._get_max_session_len`, which keeps a block for looking ahead."""
    return min(config.max_model_len, (config.num_blocks - 1) * config.block_size)


def build_engine(config: Config, model: Executor, loop: SteppedLoop, adapter: str) -> Any:
    def build_executor(_: str, cache_config: Any, misc_config: Any, **__: Any) -> Device:
        return Device(Agent(cache_config, misc_config, model), loop)

    for module in (sequence, prefill_scheduler, base_block_manager):
        module.time = LoopTime
    # Cached blocks that were last used in the same second are evicted by their address in memory.
    kv_lifecycle.id = attrgetter("block_id")
    envs.enable_check_env = False  # It looks for a GPU.
    envs.opt_ttft_policy = config.options.get("ttft_policy", "size")
    envs.opt_ttft_short_turns = config.options.get("ttft_short_turns", 3)
    with patch.object(engine, "build_executor", build_executor), patch.object(gc, "set_threshold"):
        return engine.Engine(_ANY_FOLDER, _engine_config(config, adapter))


def _engine_config(config: Config, adapter: str) -> Any:
    size = config.block_size
    is_split = config.options.get("small_kernel_blocks") or size.bit_count() > 1
    return PytorchEngineConfig(
        session_len=config.max_model_len,
        max_batch_size=config.max_batch_requests,
        max_prefill_token_num=config.max_batch_tokens,
        block_size=size,
        kernel_block_size=SMALLEST_BLOCK if is_split else size,
        num_gpu_blocks=config.num_blocks + _RESERVED_BLOCKS,
        enable_prefix_caching=config.prefix_cache,
        prefill_interval=config.options.get("prefill_interval", 16),
        adapters={adapter: _ANY_FOLDER},
    )
