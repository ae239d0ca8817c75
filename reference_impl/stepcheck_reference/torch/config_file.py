"""What a Hugging Face `config.json` means: what transformers would compute, or else an error.

A key that transformers does not read for a family changes nothing here either. One that it reads,
and that we cannot follow, is refused by name.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

from attrs import NOTHING, evolve, fields, frozen

from stepcheck_kernels.dispatch import Activation
from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.errors import ModelError
from stepcheck_reference.torch.rope import LinearRope, Llama3Rope, Rope, YarnRope
from stepcheck_reference.torch.validators import check_count

Settings: TypeAlias = Mapping[str, Any]


@frozen
class Family:
    architecture: str
    defaults: Settings
    """What a missing key means, where that differs between families."""


QWEN = {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": Family(
        "MistralForCausalLM",
        {"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    ),
    "qwen2": Family("Qwen2ForCausalLM", QWEN),
    "qwen3": Family("Qwen3ForCausalLM", QWEN | {"head_dim": 128}),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": True,
            "hidden_activation": "gelu_pytorch_tanh",
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "rope_theta": 1_000_000.0,
            "rope_local_base_freq": 10_000.0,
        },
    ),
}
"""By model type."""

UNSUPPORTED = (
    "attention_chunk_size",
    "attn_logit_softcapping",
    "kv_sharing_modes",
    "num_kv_shared_layers",
    "per_layer_config",
    "transformers_weights",
    "use_bidirectional_attention",
)
"""Each changes the result, unless it is null, false or empty."""

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
}
ROPES: dict[str, type[Rope]] = {
    "default": Rope,
    "linear": LinearRope,
    "llama3": Llama3Rope,
    "yarn": YarnRope,
}
FULL, SLIDING = "full_attention", "sliding_attention"
QUERY_KEY_VALUE = frozenset({"q_proj", "k_proj", "v_proj"})


def read_architecture(stated: Settings) -> ModelConfig:
    """Raises `KeyError` for a missing key, and `TypeError` or `ValueError` for a senseless one."""
    settings = {**_family(stated).defaults, **stated}
    _check_supported(settings)
    for name in "num_attention_heads", "hidden_size", "num_hidden_layers":
        check_count(name, settings[name])
    heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
    config = ModelConfig(
        vocab_size=settings["vocab_size"],
        hidden_size=hidden,
        intermediate_size=settings["intermediate_size"],
        num_layers=settings["num_hidden_layers"],
        num_heads=heads,
        num_kv_heads=settings.get("num_key_value_heads") or heads,
        head_size=settings.get("head_dim") or hidden // heads,
        max_position_embeddings=settings["max_position_embeddings"],
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        tied_embeddings=settings.get("tie_word_embeddings", False),
        biases=_biases(settings),
        windows=_windows(settings),
        head_norms=settings["model_type"] in ("qwen3", "gemma3_text"),
    )
    if settings["model_type"] == "gemma3_text":
        config = _as_gemma(config, settings)
    else:
        activation = _activation(settings.get("hidden_act", "silu"))
        config = evolve(config, activation=activation, rope=_only_rope(settings))
    if isinstance(config.rope, YarnRope):
        # Qwen's YaRN is switched on by hand, in a file that still states the shorter context.
        reach = int(config.rope.original_max_position_embeddings * config.rope.factor)
        config = evolve(config, max_position_embeddings=max(config.max_position_embeddings, reach))
    return config


def _family(settings: Settings) -> Family:
    model_type = settings["model_type"]
    family = FAMILIES.get(model_type)
    name = (settings.get("architectures") or [family.architecture if family else model_type])[0]
    if not family or name != family.architecture:
        raise ModelError(
            f"the architecture {name!r} (model type {model_type!r}) is not supported; "
            f"these are: {', '.join(each.architecture for each in FAMILIES.values())}"
        )
    return family


def _check_supported(settings: Settings) -> None:
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method")
        raise ModelError(f"quantized weights ({method!r}) are not supported")
    if not settings.get("is_causal", True):
        raise ModelError("attention that is not causal (is_causal in config.json) is not supported")
    for name in UNSUPPORTED:
        if settings.get(name):
            raise ModelError(f"{name} in config.json is not supported")


def _activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        supported = ", ".join(ACTIVATIONS)
        raise ModelError(f"the activation {name!r} is not supported; these are: {supported}")
    return ACTIVATIONS[name]


def _biases(settings: Settings) -> frozenset[str]:
    family = settings["model_type"]
    if family == "qwen2":
        return QUERY_KEY_VALUE
    biases: frozenset[str] = frozenset()
    if family != "mistral" and settings.get("attention_bias"):
        biases |= QUERY_KEY_VALUE | {"o_proj"}
    if family == "llama" and settings.get("mlp_bias"):
        biases |= {"gate_proj", "up_proj", "down_proj"}
    return biases


def _windows(settings: Settings) -> tuple[int | None, ...]:
    family, layers = settings["model_type"], range(settings["num_hidden_layers"])
    window = settings.get("sliding_window")
    if family.startswith("qwen") and not settings.get("use_sliding_window"):
        window = None

    if types := settings.get("layer_types"):
        if unknown := set(types) - {FULL, SLIDING}:
            raise ModelError(f"the layer type {min(unknown)!r} is not supported")
        slides = [name == SLIDING for name in types]
        if any(slides) and window is None:
            raise ValueError(f"layer_types has {SLIDING}, but no sliding_window is in use")
    elif family == "gemma3_text":
        slides = [(layer + 1) % settings["sliding_window_pattern"] != 0 for layer in layers]
    elif family.startswith("qwen") and window is not None:
        slides = [layer >= settings["max_window_layers"] for layer in layers]
    else:
        slides = [window is not None for _ in layers]

    if not any(slides):
        return ()
    check_count("sliding_window", window)
    if family == "llama" and window < settings["max_position_embeddings"]:
        # Transformers would apply it to the new tokens, and not to the prompt.
        raise ModelError("sliding_window is not supported in a Llama; Mistral is Llama with one")
    return tuple(window if sliding else None for sliding in slides)


def _as_gemma(config: ModelConfig, settings: Settings) -> ModelConfig:
    """Its two kinds of layer each have a RoPE, and `rope_scaling` is that of the full ones."""
    by_type = settings.get("rope_parameters") or {}
    if unknown := set(by_type) - {FULL, SLIDING}:
        raise ModelError(f"rope_parameters must be by layer type, but has {min(unknown)!r}")
    full = {**(by_type.get(FULL) or {}), **(settings.get("rope_scaling") or {})}
    sliding = by_type.get(SLIDING) or {}
    if not (full.get("truncate", True) and sliding.get("truncate", True)):
        raise ModelError("truncate is not supported in the RoPE of one layer type")
    return evolve(
        config,
        rope=_rope({"rope_theta": settings["rope_theta"], **full}, settings),
        window_rope=_rope({"rope_theta": settings["rope_local_base_freq"], **sliding}, settings),
        activation=_activation(settings["hidden_activation"]),
        output_norms=True,
        norm_offset=1.0,
        embedding_scale=config.hidden_size**0.5,
        attention_scale=settings["query_pre_attn_scalar"] ** -0.5,
        logit_cap=settings.get("final_logit_softcapping"),
    )


def _only_rope(settings: Settings) -> Rope:
    """Transformers 4 wrote `rope_theta` beside `rope_scaling`; 5 writes `rope_parameters`."""
    stated = {"rope_theta": settings.get("rope_theta", 10_000.0)}
    stated |= settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    if FULL in stated or SLIDING in stated:
        raise ModelError("rope_parameters by layer type are supported only in Gemma 3")
    # This one key, at the top level, wins over the same key among the parameters.
    if (original := "original_max_position_embeddings") in settings:
        stated[original] = settings[original]
    return _rope(stated, settings)


def _rope(parameters: Settings, settings: Settings) -> Rope:
    stated = {
        "original_max_position_embeddings": settings["max_position_embeddings"],
        "partial_rotary_factor": settings.get("partial_rotary_factor"),
        **{name: value for name, value in parameters.items() if value is not None},
        "theta": parameters["rope_theta"],
        "truncate": bool(parameters.get("truncate", True)),
    }
    variant = stated.get("rope_type") or stated.get("type") or "default"
    if variant not in ROPES:
        raise ModelError(
            f"the RoPE variant {variant!r} is not supported; these are: {', '.join(ROPES)}"
        )
    if (share := stated["partial_rotary_factor"]) not in (None, 1):
        raise ModelError(f"partial RoPE (partial_rotary_factor {share!r}) is not supported")
    rope = ROPES[variant]
    given = (each.name for each in fields(rope) if each.name in stated or each.default is NOTHING)
    return rope(**{name: stated[name] for name in given})
