"""A config in vLLM's terms, as text. It needs no vLLM, which may be in another interpreter.

The adapter says the same in objects. Every script is run before it is shown, so where the two
disagree an export is refused.
"""

import json
import shlex
from math import lcm
from typing import Any

from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.pools import Pools
from stepcheck_spec.records import Config

_SCHEDULER_DEFAULTS = {
    "long_prefill_token_threshold": 0,
    "long_prefill_token_threshold_adaptive": False,
    "scheduler_reserve_full_isl": True,
    "watermark": 0.0,
    "cache_aware_admission_window": 0,
    "prefill_schedule_interval": 1,
}
_FLAG_NAMES = {"policy": "scheduling_policy"}
_VALUES_PER_TOKEN, _UNLIMITED, _ON_THE_GRID_OF_HITS = 8, 1 << 30, -1


def scheduler(config: Config) -> dict[str, Any]:
    settings = {
        "max_num_batched_tokens": config.max_batch_tokens,
        "max_num_seqs": config.max_batch_requests,
        "enable_chunked_prefill": config.chunked_prefill,
        "async_scheduling": config.overlap > 0,
        **({"async_scheduling_depth": config.overlap + 1} if config.overlap > 1 else {}),
        **({"policy": "priority"} if config.priority else {}),
    }
    for name, default in _SCHEDULER_DEFAULTS.items():
        if config.options.get(name, default) != default:
            settings[name] = config.options[name]
    return settings


def cache(config: Config) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "block_size": config.block_size,
        "num_gpu_blocks_override": config.num_blocks + 1,  # Block 0 is the null block.
        "enable_prefix_caching": config.prefix_cache,
    }
    if config.caches:
        if (retention := config.options.get("retention", 0)) != 0:
            settings["prefix_cache_retention_interval"] = (
                retention and retention * Pools(config).unit
            )
        if config.options.get("match_unit"):
            settings["prefix_match_unit"] = config.options["match_unit"]
        if config.options.get("shared_checkpoint"):
            settings["enable_mamba_shared_prefix_checkpoint"] = True
    return settings


def speculative(config: Config) -> dict[str, Any]:
    method = "ngram_gpu" if config.overlap else "ngram"
    if any(each.lookahead for each in config.caches):
        method = "eagle"
    return {"method": method, "num_speculative_tokens": config.draft_tokens}


def model(config: Config) -> dict[str, Any]:
    """What the template needs to describe the layers and the encoder."""
    widths = [_width(config, each) for each in config.caches]
    is_state = [each.kind is CacheKind.STATE for each in config.caches]
    checkpoint = config.options.get("checkpoint", 0)
    if checkpoint == _ON_THE_GRID_OF_HITS:
        checkpoint = config.options.get("match_unit") or config.block_size
    sizes = [each.block_size or config.block_size for each in config.caches]
    return {
        "layers": list(zip(config.caches, widths, strict=True)),
        "page": _VALUES_PER_TOKEN * lcm(*sizes),
        "checkpoint": checkpoint,
        "state_width": widths[is_state.index(True)] if any(is_state) else None,
        "is_hybrid": any(is_state) and not all(is_state),
        "eagle": speculative(config)["method"] == "eagle",
        "encoder_cache": config.encoder_cache or _UNLIMITED,
        "largest_item": min(config.encoder_budget, config.encoder_cache) or _UNLIMITED,
    }


def flags(config: Config) -> list[str]:
    """For `vllm serve`."""
    settings = {"max_model_len": config.max_model_len} | scheduler(config) | cache(config)
    if config.encoder_cache not in (0, config.max_batch_tokens):
        settings["encoder_cache_size"] = config.encoder_cache
    if config.whole_items:
        settings["disable_chunked_mm_input"] = True
    if config.draft_tokens:
        settings["speculative_config"] = json.dumps(speculative(config))
    return [_flag(_FLAG_NAMES.get(name, name), value) for name, value in settings.items()]


def _flag(name: str, value: object) -> str:
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return f"--{name}" if value else f"--no-{name}"
    return f"--{name} {shlex.quote(str(value))}"


def _width(config: Config, cache: Cache) -> int:
    if cache.kind is CacheKind.STATE and not config.prefix_cache:
        return config.max_model_len
    return cache.block_size or config.block_size
