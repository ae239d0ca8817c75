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
from vllm.platforms import current_platform

from stepcheck_adapters.vllm import media
from stepcheck_adapters.vllm.layers import width_of
from stepcheck_adapters.vllm.releases import construct, keywords
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.pools import Pools
from stepcheck_spec.records import Config

# Releases that have both refuse plain "ngram" with async scheduling.
_ASYNC_DRAFT_METHOD = "ngram_gpu" if "ngram_gpu" in get_args(SpeculativeMethod) else "ngram"
_MODEL = str(Path(__file__).with_name("model"))


def vllm_config(
    config: Config, rank: int, scheduler_cls: type | str | None, **more: Any
) -> VllmConfig:
    """A new config for one rank, which has passed vLLM's own validation."""
    model = copy.copy(_model_config(config.max_model_len, experts=in_lockstep(config)))
    parallel = _parallel_config(config, rank)
    made = VllmConfig(
        model_config=model,
        parallel_config=parallel,
        device_config=DeviceConfig(device="cpu"),
        scheduler_config=scheduler_config(config, scheduler_cls),
        speculative_config=_speculative_config(config, model, parallel),
        cache_config=_cache_config(config),
        **more,
    )
    for cache in config.caches:
        if cache.kind is CacheKind.STATE:  # A hybrid model's own hook sets it at this point.
            made.cache_config.mamba_block_size = width_of(config, cache)
    if media.HAS_MEDIA:
        media.make_multimodal(made, config)
    return made


def in_lockstep(config: Config) -> bool:
    return config.ranks > 1 and not config.prefill_ranks


def _cache_config(config: Config) -> CacheConfig:
    settings: dict[str, Any] = {}
    if config.caches:
        retention = config.options.get("retention", 0)
        settings = {
            "prefix_cache_retention_interval": retention and retention * Pools(config).unit,
            "prefix_match_unit": config.options.get("match_unit") or None,
            "enable_mamba_shared_prefix_checkpoint": config.options.get("shared_checkpoint", False),
        }
    return CacheConfig(
        block_size=config.block_size,
        enable_prefix_caching=config.prefix_cache,
        num_gpu_blocks_override=config.num_blocks + 1,  # Block 0 is the null block.
        **settings,
    )


class _Model(torch.nn.Module):
    """Never built. vLLM reads its signatures, and concludes that it generates text."""

    def __init__(self, vllm_config: VllmConfig, prefix: str = "") -> None: ...
    def embed_input_ids(self, input_ids: torch.Tensor) -> None: ...
    def forward(self, input_ids: torch.Tensor, positions: torch.Tensor) -> None: ...
    def compute_logits(self, hidden_states: torch.Tensor) -> None: ...


ModelRegistry.register_model("StepcheckModel", _Model)
ModelRegistry.register_model("EagleStepcheckModel", _Model)
type(current_platform).support_hybrid_kv_cache = classmethod(lambda cls: True)  # As on CUDA.


@functools.cache
def _model_config(max_model_len: int, *, experts: bool) -> ModelConfig:
    """vLLM keeps ranks in lockstep only for a mixture of experts."""
    return ModelConfig(
        model=_MODEL,
        skip_tokenizer_init=True,
        enforce_eager=True,
        max_model_len=max_model_len,
        hf_overrides={"num_local_experts": 8} if experts else {},
    )


def _parallel_config(config: Config, rank: int) -> ParallelConfig:
    if not in_lockstep(config):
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
        name: value for name, value in config.options.items() if name in keywords(SchedulerConfig)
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
    """The suite proposes the drafts, so only a drafter with a cache needs a draft model."""
    if not config.draft_tokens:
        return None
    if any(cache.lookahead for cache in config.caches):
        return copy.copy(_eagle(config.draft_tokens, config.max_model_len))
    return construct(
        SpeculativeConfig,
        method=_ASYNC_DRAFT_METHOD if config.overlap else "ngram",
        num_speculative_tokens=config.draft_tokens,
        target_model_config=model,
        target_parallel_config=parallel,
    )


@functools.cache
def _eagle(drafts: int, max_model_len: int) -> SpeculativeConfig:
    return SpeculativeConfig(
        method="eagle",
        model=_MODEL,
        num_speculative_tokens=drafts,
        target_model_config=_model_config(max_model_len, experts=False),
        target_parallel_config=ParallelConfig(),
    )
