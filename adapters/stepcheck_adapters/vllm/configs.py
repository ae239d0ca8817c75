"""How to say a config in vLLM's terms."""

import copy
import functools
from pathlib import Path
from typing import Any, get_args

import torch
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    ModelConfig,
    ParallelConfig,
    SchedulerConfig,
    SpeculativeConfig,
    VllmConfig,
)
from vllm.config.speculative import SpeculativeMethod
from vllm.model_executor.models import ModelRegistry

from stepcheck_adapters.vllm.options import NOT_OF_THE_SCHEDULER
from stepcheck_adapters.vllm.releases import construct
from stepcheck_spec.records import Config

# Releases that have both refuse plain "ngram" with async scheduling.
_ASYNC_DRAFT_METHOD = "ngram_gpu" if "ngram_gpu" in get_args(SpeculativeMethod) else "ngram"


def vllm_config(config: Config, rank: int, scheduler_cls: type | str | None) -> VllmConfig:
    """A new config for one rank, which has passed vLLM's own validation."""
    model = copy.copy(_model_config(config.max_model_len, experts=config.ranks > 1))
    parallel = _parallel_config(config, rank)
    return VllmConfig(
        model_config=model,
        parallel_config=parallel,
        device_config=DeviceConfig(device="cpu"),
        scheduler_config=scheduler_config(config, scheduler_cls),
        speculative_config=_speculative_config(config, model, parallel),
        cache_config=CacheConfig(
            block_size=config.block_size,
            enable_prefix_caching=config.prefix_cache,
            num_gpu_blocks_override=config.num_blocks + 1,  # Block 0 is the null block.
        ),
    )


class _Model(torch.nn.Module):
    """Never built. vLLM reads its signatures, and concludes that it generates text."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...
    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...


ModelRegistry.register_model("StepcheckModel", _Model)


@functools.cache
def _model_config(max_model_len: int, *, experts: bool) -> ModelConfig:
    """vLLM keeps ranks in lockstep only for a mixture of experts."""
    return ModelConfig(
        model=str(Path(__file__).with_name("model")),
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=max_model_len,
        hf_overrides={"num_local_experts": 8} if experts else {},
    )


def _parallel_config(config: Config, rank: int) -> ParallelConfig:
    if config.ranks == 1:
        return ParallelConfig()
    return ParallelConfig(
        data_parallel_size=config.ranks,
        data_parallel_rank=rank,
        data_parallel_rank_local=rank,
        distributed_executor_backend="uni",
        _data_parallel_master_port_list=[0],  # Or vLLM binds sockets to find free ports.
    )


def scheduler_config(config: Config, scheduler_cls: type | str | None) -> SchedulerConfig:
    settings: dict[str, Any] = {
        name: value for name, value in config.options.items() if name not in NOT_OF_THE_SCHEDULER
    }
    if config.overlap > 1:
        settings["async_scheduling_depth"] = config.overlap + 1
    return SchedulerConfig(
        max_model_len=config.max_model_len,
        is_encoder_decoder=False,
        max_num_batched_tokens=config.max_batch_tokens,
        max_num_seqs=config.max_batch_requests,
        enable_chunked_prefill=config.chunked_prefill,
        policy="priority" if config.priority else "fcfs",
        async_scheduling=config.overlap > 0,
        scheduler_cls=scheduler_cls,
        **settings,
    )


def _speculative_config(
    config: Config, model: ModelConfig, parallel: ParallelConfig
) -> SpeculativeConfig | None:
    """The suite proposes the drafts, so name a method that needs no draft model."""
    if not config.draft_tokens:
        return None
    return construct(
        SpeculativeConfig,
        method=_ASYNC_DRAFT_METHOD if config.overlap else "ngram",
        num_speculative_tokens=config.draft_tokens,
        target_model_config=model,
        target_parallel_config=parallel,
    )
