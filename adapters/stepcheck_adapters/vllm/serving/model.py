"""What a model's config.json says that bears on scheduling. No weight is read, and no code run."""

import json
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from vllm.config.model import try_match_architecture_defaults
from vllm.model_executor.models import registry

from stepcheck_spec.cache_records import Cache, CacheKind

_STATE_KEYS = (
    *("hybrid_override_pattern", "linear_attn_config", "full_attention_interval"),
    *("attn_layer_period", "mamba_d_state", "conv_kernel", "conv_L_cache"),
)
_STATE_LAYERS = {"mamba", "linear_attention", "conv"}
_ONLY_STATES = {"mamba", "mamba2", "falcon_mamba"}
_ALTERNATING = {"gemma2", "gemma3_text", "cohere2"}
"""These have full layers between their windows, whether or not they list their layers."""
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts")
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length")
_MODALITIES = {"vision_": "image", "video_": "video", "audio_": "audio"}
"""By how a key of the config begins."""


class Model(NamedTuple):
    caches: tuple[Cache, ...]
    modalities: frozenset[str]
    has_experts: bool
    length: int | None
    stop_tokens: int
    """How many it has."""


def read_model(arguments: Namespace) -> Model:
    """Raises ValueError with the cause."""
    whole = _config_json(arguments) | dict(arguments.hf_overrides or {})
    text = whole | (whole.get("text_config") or whole.get("llm_config") or {})
    if whole.get("is_encoder_decoder"):
        raise ValueError("the model has an encoder and cross-attention, which are not covered")
    if not (whole.get("architectures") or whole.get("model_type")):
        raise ValueError("its config.json names no architecture")
    if arguments.runner == "auto" and any(map(_pools, whole.get("architectures") or ())):
        raise ValueError("its architecture is that of a pooling model, and those are not covered")
    stops = text.get("eos_token_id")
    return Model(
        _caches(text, windows=not arguments.disable_sliding_window),
        modalities=frozenset(
            name for key in whole for start, name in _MODALITIES.items() if key.startswith(start)
        ),
        has_experts=any(text.get(key) for key in _EXPERT_KEYS),
        length=next((int(text[key]) for key in _LENGTH_KEYS if text.get(key)), None),
        stop_tokens=len(stops) if isinstance(stops, list) else 1,
    )


def _pools(architecture: str) -> bool:
    """As vLLM decides it, short of importing the model's code."""
    if architecture in registry._TEXT_GENERATION_MODELS | registry._MULTIMODAL_MODELS:
        return False
    match = try_match_architecture_defaults(architecture)
    return bool(match and match[1][0] == "pooling")


def _config_json(arguments: Namespace) -> dict[str, Any]:
    name = arguments.hf_config_path or arguments.model_tag or arguments.model
    try:
        file = Path(name, "config.json") if Path(name).is_dir() else _from_the_hub(name, arguments)
        config = json.loads(file.read_bytes())
    except Exception as error:  # The hub's client has errors of many kinds.
        raise ValueError(f"cannot read the config.json of {name}: {error}") from error
    if not isinstance(config, dict):
        raise ValueError(f"the config.json of {name} is not a JSON object")
    return config


def _from_the_hub(name: str, arguments: Namespace) -> Path:
    from huggingface_hub import hf_hub_download

    token = arguments.hf_token
    return Path(hf_hub_download(name, "config.json", revision=arguments.revision, token=token))


def _caches(text: Mapping[str, Any], windows: bool) -> tuple[Cache, ...]:
    """By default vLLM keeps the KV of local attention as it does full attention's."""
    family, layers = text.get("model_type"), set(text.get("layer_types") or ())
    if family in _ONLY_STATES:
        return (Cache(kind=CacheKind.STATE),)
    span = text.get("sliding_window") if windows and text.get("use_sliding_window", True) else None
    if not isinstance(span, int) or (layers and "sliding_attention" not in layers):
        span = None
    has_a_state = bool(layers & _STATE_LAYERS) or any(text.get(key) for key in _STATE_KEYS)
    alternates = family in _ALTERNATING or text.get("sliding_window_pattern")
    has_full = not span or "full_attention" in layers or bool(alternates)
    caches = [Cache()] * has_full
    caches += [Cache(kind=CacheKind.WINDOW, span=span)] if span else []
    caches += [Cache(kind=CacheKind.STATE)] * has_a_state
    return tuple(caches)
