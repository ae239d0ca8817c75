"""The model, as start-up sees it: one layer for each cache. vLLM itself puts them into groups."""

from math import lcm
from typing import Any

import torch
from vllm.v1 import kv_cache_interface as specs
from vllm.v1.core import single_type_kv_cache_manager as managers

from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.records import Config

HAS_SEVERAL_CACHES = hasattr(managers.MambaManager, "layer_config")
"""Before 0.35 a layer was described in other terms, of which only full attention is spoken here."""

_VALUES_PER_TOKEN = 8
BYTES_PER_TOKEN = 2 * _VALUES_PER_TOKEN * torch.float32.itemsize
_ON_THE_GRID_OF_HITS = -1
"""A value of the option `checkpoint`."""


def width_of(config: Config, cache: Cache) -> int:
    """The positions in one block. Without prefix caching, one state serves a whole request."""
    if cache.kind is CacheKind.STATE and not config.prefix_cache:
        return config.max_model_len
    return cache.block_size or config.block_size


def checkpoint_alignment(config: Config) -> int | None:
    """Where the layer's kernel can save a state from the middle of a row, if it can at all."""
    alignment = config.options.get("checkpoint", 0)
    if alignment == _ON_THE_GRID_OF_HITS:
        alignment = config.options.get("match_unit") or config.block_size
    return alignment or None


class Layers:
    """What start-up asks of an executor."""

    groups: list[int]
    """Once vLLM has planned the cache: the group of each layer."""

    def __init__(self, config: Config) -> None:
        self._config = config
        caches = config.caches or [Cache()]
        self._layers = {f"model.layers.{at}.attn": cache for at, cache in enumerate(caches)}
        self._page = _VALUES_PER_TOKEN * lcm(*(c.block_size or config.block_size for c in caches))
        """Every layer has pages of one size, as after vLLM's own alignment."""

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        return [{name: self._attention(cache) for name, cache in self._layers.items()}]

    def get_kv_cache_layer_configs(self) -> list[dict[str, Any]]:
        return [{name: self._layer_config(cache) for name, cache in self._layers.items()}]

    def initialize_from_config(self, layouts: list[Any]) -> None:
        [self.layout] = layouts
        groups = enumerate(self.layout.kv_cache_groups)
        group_of = {name: at for at, group in groups for name in group.layer_names}
        self.groups = [group_of[name] for name in self._layers]

    def get_supported_kv_cache_layouts(self) -> list[list[str]]:
        return [["LBHNC", "LBNHC"] if self._config.moves_kv else ["LBNHC"]]

    def determine_available_memory(self) -> list[int]:
        """Any amount will do, because `num_gpu_blocks_override` sizes the pool."""
        return [1 << 30]

    def _nothing_to_do(self, *arguments: object) -> None:
        """There is no device to set up, or to wait for."""

    register_failure_callback = set_kv_cache_layout = collective_rpc = _nothing_to_do
    compile_or_warm_up_model = _nothing_to_do

    def _layer_config(self, cache: Cache) -> Any:
        if cache.kind is CacheKind.STATE:
            return self._state(cache)
        spec, span = self._attention(cache), cache.span
        if cache.kind is CacheKind.WINDOW:
            return managers.SlidingWindowManager.layer_config(spec, sliding_window=span)
        if cache.kind is CacheKind.CHUNK:
            return managers.ChunkedLocalAttentionManager.layer_config(
                spec, attention_chunk_size=span
            )
        return managers.FullAttentionManager.layer_config(spec)

    def _attention(self, cache: Cache) -> Any:
        spec = getattr(specs, "FullAttentionSpec", specs.AttentionSpec)
        width = width_of(self._config, cache)
        return spec(
            block_size=width, num_kv_heads=1, head_size=self._page // width, dtype=torch.float32
        )

    def _state(self, cache: Cache) -> Any:
        config, keys_and_values = self._config, 2 * self._page
        alignment = checkpoint_alignment(config)
        return managers.MambaManager.layer_config(
            specs.MambaSpec(
                block_size=width_of(config, cache),
                shapes=((keys_and_values,),),
                dtypes=(torch.float32,),
            ),
            enable_prefix_caching=config.prefix_cache,
            num_speculative_blocks=config.draft_tokens,
            num_prefill_checkpoint_blocks=int(alignment is not None),
            prefill_checkpoint_alignment=alignment,
        )
