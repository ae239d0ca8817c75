"""Which caches SGLang can have, and the model and arguments that give it those.

It has a pool for full attention, which is the config's, and beside it one for a window or one for
Mamba states. A window is one of a Llama's two layers, and the states are a Falcon-H1's.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import evolve

from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config, Scalar

ENVIRONMENT = {
    "swa_eviction_interval": "SGLANG_SWA_EVICTION_INTERVAL",
    "release_prefill_swa": "SGLANG_OPT_RELEASE_PREFILL_SWA",
    "mamba_skip_decode_lock": "SGLANG_OPT_MAMBA_SKIP_DECODE_LOCK",
}
_OF_A_WINDOW: dict[str, tuple[Scalar, ...]] = {
    "swa_eviction_interval": (128, 1, 2, 5),
    "release_prefill_swa": (False, True),
}
_OF_CHECKPOINTS: dict[str, tuple[Scalar, ...]] = {
    "mamba_radix_cache_strategy": ("extra_buffer", "extra_buffer_lazy", "no_buffer"),
    "hybrid_cache_checkpoints_level": (2, 3),
    "mamba_skip_decode_lock": (False, True),
    "mamba_track_blocks": (1, 2, 3),
    "mamba_chunks_per_page": (1, 2),
}
OPTIONS = _OF_A_WINDOW | _OF_CHECKPOINTS
SERVER_OPTIONS = ("mamba_radix_cache_strategy", "hybrid_cache_checkpoints_level")
"""Those of them that are fields of `ServerArgs`."""

_MODEL = Path(__file__).with_name("model")
_WINDOW_SHARE = 0.8
"""SGLang's default `swa_full_tokens_ratio`."""
_LEAST_CHUNK = 2
"""The kernel's chunk must be longer than the state of the convolution."""
_STATES_PER_SEAT = 3


def second(config: Config) -> Cache | None:
    """The cache that a fitted config has beside full attention."""
    return config.caches[-1] if config.caches else None


def divide_the_pool(config: Config) -> Config:
    """Keep the last window or state, behind full attention. If they shared a pool, halve it."""
    others = [each for each in config.caches if each.kind in (CacheKind.WINDOW, CacheKind.STATE)]
    if not others:
        return evolve(config, caches=())
    cache = others[-1]
    cache = Cache(
        kind=cache.kind, span=cache.span, block_size=cache.block_size, num_blocks=cache.num_blocks
    )
    blocks = config.num_blocks if cache.num_blocks else -(-config.num_blocks // 2)
    if cache.span:  # The window's pool is no larger, and must hold more than a window and a page.
        blocks = max(blocks, _least_window_pool(config, cache.span))
    return evolve(config, caches=(Cache(), cache), num_blocks=blocks)


def fit_caches(config: Config) -> Config:
    """The rest of the config is fitted by now."""
    cache = second(config)
    options = {name: value for name, value in config.options.items() if name not in OPTIONS}
    if cache is None:
        return evolve(config, options=options)
    if cache.span:
        kept = {name: value for name, value in config.options.items() if name in _OF_A_WINDOW}
        return _fit_window(evolve(config, options=options | kept), cache, cache.span)
    kept = {
        name: value
        for name, value in config.options.items()
        if name in _OF_CHECKPOINTS and config.prefix_cache and _accepts(config, name, value)
    }
    return _fit_states(evolve(config, options=options | kept), cache)


def _least_window_pool(config: Config, span: int) -> int:
    return (span - 1) // config.block_size + 2


def _fit_window(config: Config, cache: Cache, span: int) -> Config:
    wanted = cache.num_blocks or int(config.num_blocks * _WINDOW_SHARE)
    blocks = _worst_case_window_pool(config) or max(wanted, _least_window_pool(config, span))
    cache = evolve(cache, block_size=None, num_blocks=min(blocks, config.num_blocks))
    return evolve(config, caches=(Cache(), cache))


def _worst_case_window_pool(config: Config) -> int | None:
    """With chunks and no radix cache, SGLang itself sizes the pool for all seats. In pages."""
    span, page = config.caches[-1].span, config.block_size
    if span is None or config.prefix_cache or not config.chunked_prefill:
        return None
    interval = int(config.options.get("swa_eviction_interval", 128) or 1)
    per_seat = span - 1 + interval + 2 * page
    in_flight = (1 + config.overlap) * config.max_batch_tokens
    return -(-(per_seat * config.max_batch_requests + in_flight + page) // page)


def window_room(config: Config) -> int:
    """The longest request that a window's pool is sure to hold.

    Start-up promises nothing of a pool that it has not sized itself. So there a request counts at
    its full length, with the two pages that SGLang keeps of any pool.
    """
    cache = second(config)
    if cache and cache.span and cache.num_blocks not in (None, _worst_case_window_pool(config)):
        return ((cache.num_blocks or 0) - 2) * config.block_size
    return config.max_model_len


def _accepts(config: Config, option: str, value: Scalar) -> bool:
    match option, value:
        case "mamba_radix_cache_strategy", "no_buffer":
            return config.block_size == 1 and not config.overlap
        case "mamba_radix_cache_strategy", "extra_buffer_lazy":
            return config.overlap > 0
        case "mamba_chunks_per_page", int(chunks):
            return config.block_size % chunks == 0 and config.block_size >= chunks * _LEAST_CHUNK
    return True


def _fit_states(config: Config, cache: Cache) -> Config:
    page, per_seat = config.block_size, _states_per_seat(config)
    spacing = max(-(-(cache.block_size or page) // page) * page, _LEAST_CHUNK)
    if config.options.get("mamba_chunks_per_page", 1) != 1:
        spacing = page
    states = cache.num_blocks or max(config.num_blocks, per_seat * config.max_batch_requests)
    states = max(states, per_seat)
    cache = evolve(cache, block_size=spacing if spacing > page else None, num_blocks=states)
    seats = min(config.max_batch_requests, states // per_seat)
    return evolve(config, caches=(Cache(), cache), max_batch_requests=seats)


def _states_per_seat(config: Config) -> int:
    """SGLang lowers the seats to what the pool of states holds at this rate."""
    if not config.prefix_cache:
        return 1
    default = "extra_buffer" if config.overlap or config.block_size > 1 else "no_buffer"
    strategy = config.options.get("mamba_radix_cache_strategy", default)
    if strategy == "no_buffer":
        return _STATES_PER_SEAT
    buffers = 2 if config.overlap and strategy == "extra_buffer" else 1
    return _STATES_PER_SEAT + buffers - bool(config.options.get("mamba_skip_decode_lock"))


def arguments(config: Config) -> Mapping[str, Any]:
    """The fields of `ServerArgs` that choose the model and size the second pool."""
    cache = second(config)
    if cache is None:
        return {"model_path": str(_MODEL)}
    blocks = cache.num_blocks or config.num_blocks
    if cache.span:
        layers = ["full_attention", "sliding_attention"]
        model = {"num_hidden_layers": 2, "layer_types": layers, "sliding_window": cache.span}
        return {
            "model_path": str(_MODEL),
            "json_model_override_args": json.dumps(model),
            # Half a page more, since SGLang rounds the product down.
            "swa_full_tokens_ratio": min(1.0, (blocks + 0.5) / config.num_blocks),
        }
    spacing = cache.block_size or config.block_size
    chunk = spacing // int(config.options.get("mamba_chunks_per_page") or 1)
    return {
        "model_path": str(_MODEL / "with_states"),
        "json_model_override_args": json.dumps({"mamba_chunk_size": chunk}),
        "max_mamba_cache_size": blocks * config.ranks,
        "mamba_track_interval": spacing * int(config.options.get("mamba_track_blocks") or 1),
    }
