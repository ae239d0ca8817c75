"""Which caches vLLM can have, and how small their pool may be. Its own planning decides."""

from functools import lru_cache
from types import SimpleNamespace

from attrs import evolve
from vllm.config import VllmConfig
from vllm.v1.engine.core import EngineCore

from stepcheck_adapters.vllm import configs
from stepcheck_adapters.vllm.layers import Layers, width_of
from stepcheck_adapters.vllm.options import OF_THE_CACHES
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config

_REMEMBERED = 1024
_AMPLE = 1 << 24


def planned(config: Config, made: VllmConfig) -> Layers | None:
    """Run the engine core's planning of the cache. None if it finds the pool too small."""
    layers = Layers(config)
    made.cache_config.block_size = config.block_size
    made.cache_config.num_gpu_blocks_override = config.num_blocks + 1
    core = SimpleNamespace(model_executor=layers, collective_rpc=lambda *_, **__: None)
    try:
        EngineCore._initialize_kv_caches(core, made)
    except ValueError as refusal:
        if "memory" not in str(refusal):
            raise
        return None
    return layers


@lru_cache(_REMEMBERED)
def fit_caches(config: Config) -> Config:
    config = without_idle_options(evolve(config, caches=_expressible(config)))
    try:
        made = configs.vllm_config(config, 0, None)
        layers = planned(evolve(config, num_blocks=_AMPLE), made)
    except (ValueError, AssertionError) as refusal:
        if "Chunked MM input is required" in str(refusal):
            return fit_caches(evolve(config, whole_items=False))
        if "prefix_match_unit" in str(refusal):
            return fit_caches(_without(config, "match_unit"))
        if "enough slots" in str(refusal) and config.max_batch_tokens <= config.draft_tokens:
            return fit_caches(evolve(config, max_batch_tokens=config.draft_tokens + 1))
        raise
    assert layers
    if len(set(layers.groups)) < len(config.caches):
        return fit_caches(evolve(config, caches=_merged(config.caches, layers.groups)))
    if planned(config, made):
        return config
    demand = sum(
        each.max_allocated_blocks_per_request(made) for each in layers.layout.kv_cache_groups
    )
    config = evolve(config, num_blocks=max(config.num_blocks + 1, demand - 1))
    while not planned(config, made):
        config = evolve(config, num_blocks=config.num_blocks + 1)
    return config


def without_idle_options(config: Config) -> Config:
    """vLLM refuses or ignores each of these for a model that has no cache for it to act on."""
    kinds = {cache.kind for cache in config.caches if config.prefix_cache}
    if CacheKind.STATE not in kinds:
        kept = {"retention"} if CacheKind.WINDOW in kinds else set()
        return _without(config, *OF_THE_CACHES.keys() - kept)
    if config.block_size % max(1, config.options.get("checkpoint", 0)):  # A block is whole tiles.
        config = _without(config, "checkpoint")
    return config if config.options.get("match_unit") else _without(config, "shared_checkpoint")


def _expressible(config: Config) -> list[Cache]:
    """There is one pool, and `--block-size` is that of the states, and of a model of one kind.

    Local attention needs chunks of whole blocks, and says that it cannot mix block sizes.
    """
    size, kinds = config.block_size, [cache.kind for cache in config.caches]
    one_size = CacheKind.CHUNK in kinds or len(kinds) == 1
    caches = []
    for cache in config.caches:
        if cache.kind is CacheKind.CHUNK and cache.span:
            cache = evolve(cache, span=-(-cache.span // size) * size)
        if one_size or cache.kind is CacheKind.STATE or width_of(config, cache) == size:
            cache = evolve(cache, block_size=None)
        caches.append(evolve(cache, num_blocks=None))
    return caches


def _merged(caches: tuple[Cache, ...], groups: list[int]) -> list[Cache]:
    """Layers that vLLM puts into one group share a table, and so are one cache."""
    merged: dict[int, Cache] = {}
    for group, cache in zip(groups, caches, strict=True):
        if group not in merged or cache.lookahead:
            merged[group] = cache
    return list(merged.values())


def _without(config: Config, *names: str) -> Config:
    if config.options.keys().isdisjoint(names):
        return config
    return evolve(config, options={k: v for k, v in config.options.items() if k not in names})
