"""The shape of a model, and how a Hugging Face `config.json` states it."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from attrs import Attribute, field, fields, frozen
from torch import Tensor

ARCHITECTURES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
}
"""By model type. With full attention, they differ only in which projections have a bias."""


class ModelError(Exception):
    """A model cannot be found, read or run. The message is one line."""


def _check_count(name: str, value: object) -> None:
    if not isinstance(value, int) or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def _count(_: object, attribute: "Attribute[int]", value: int) -> None:
    _check_count(attribute.name, value)


@frozen
class Rope:
    """Rotary position embeddings."""

    theta: float = field(default=10_000.0, converter=float)

    def frequencies(self, head_size: int) -> Tensor:
        return 1.0 / self.theta ** (torch.arange(0, head_size, 2).float() / head_size)


@frozen(kw_only=True)
class LinearRope(Rope):
    """Every rotation is slowed by `factor`."""

    factor: float = field(converter=float)

    def frequencies(self, head_size: int) -> Tensor:
        return super().frequencies(head_size) / self.factor


@frozen(kw_only=True)
class Llama3Rope(Rope):
    """Rotations that turn seldom in the original context are slowed, with a ramp between."""

    factor: float = field(converter=float)
    low_freq_factor: float = field(converter=float)
    high_freq_factor: float = field(converter=float)
    original_max_position_embeddings: int = field(validator=_count)

    def frequencies(self, head_size: int) -> Tensor:
        plain = super().frequencies(head_size)
        turns = plain * self.original_max_position_embeddings / math.tau
        ramp = (turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)
        return torch.lerp(plain / self.factor, plain, ramp.clamp(0, 1))


ROPES: dict[str, type[Rope]] = {"default": Rope, "linear": LinearRope, "llama3": Llama3Rope}


@frozen(kw_only=True)
class ModelConfig:
    """The sizes of a Llama-family model."""

    vocab_size: int = field(validator=_count)
    hidden_size: int = field(validator=_count)
    intermediate_size: int = field(validator=_count)
    num_layers: int = field(validator=_count)
    num_heads: int = field(validator=_count)
    num_kv_heads: int = field(validator=_count)
    head_size: int = field(validator=_count)
    max_position_embeddings: int = field(validator=_count)
    norm_epsilon: float = field(default=1e-6, converter=float)
    rope: Rope = Rope()
    tied_embeddings: bool = False
    eos_token_ids: tuple[int, ...] = ()

    def __attrs_post_init__(self) -> None:
        if self.num_heads % self.num_kv_heads:
            raise ValueError(f"{self.num_heads} heads cannot share {self.num_kv_heads} KV heads")

    @classmethod
    def from_hugging_face(cls, settings: Mapping[str, Any]) -> Self:
        """Read the contents of a `config.json`, and refuse what would run wrongly."""
        try:
            _check_supported(settings)
            heads, hidden = settings["num_attention_heads"], settings["hidden_size"]
            _check_count("num_attention_heads", heads)
            _check_count("hidden_size", hidden)
            return cls(
                vocab_size=settings["vocab_size"],
                hidden_size=hidden,
                intermediate_size=settings["intermediate_size"],
                num_layers=settings["num_hidden_layers"],
                num_heads=heads,
                num_kv_heads=settings.get("num_key_value_heads") or heads,
                head_size=settings.get("head_dim") or hidden // heads,
                max_position_embeddings=settings.get("max_position_embeddings", 2048),
                norm_epsilon=settings.get("rms_norm_eps", 1e-6),
                rope=_rope(settings),
                tied_embeddings=settings.get("tie_word_embeddings", False),
                eos_token_ids=_eos_token_ids(settings.get("eos_token_id")),
            )
        except KeyError as error:
            raise ModelError(f"config.json has no {error}") from error
        except (AttributeError, TypeError, ValueError) as error:
            raise ModelError(f"config.json is invalid: {error}") from error


def _check_supported(settings: Mapping[str, Any]) -> None:
    model_type = settings["model_type"]
    expected = ARCHITECTURES.get(model_type)
    name = (settings.get("architectures") or [expected or model_type])[0]
    if name != expected:
        raise ModelError(
            f"the architecture {name!r} (model type {model_type!r}) is not supported; "
            f"these are: {', '.join(ARCHITECTURES.values())}"
        )
    if (activation := settings.get("hidden_act", "silu")) not in ("silu", "swish"):
        raise ModelError(f"the activation {activation!r} is not supported; silu is")
    if quantization := settings.get("quantization_config"):
        method = quantization.get("quant_method")
        raise ModelError(f"quantized weights ({method!r}) are not supported")
    window = settings.get("sliding_window", 4096)
    slides = model_type == "mistral" or settings.get("use_sliding_window")
    if slides and window and window < settings.get("max_position_embeddings", math.inf):
        raise ModelError(f"sliding-window attention (of {window} positions) is not supported")


def _eos_token_ids(stated: Any) -> tuple[int, ...]:
    ids = () if stated is None else tuple(stated) if isinstance(stated, list) else (stated,)
    if not all(isinstance(token, int) for token in ids):
        raise ValueError(f"eos_token_id must be an integer or a list of them, not {stated!r}")
    return ids


def _rope(settings: Mapping[str, Any]) -> Rope:
    """Transformers 4 wrote `rope_theta` beside `rope_scaling`; 5 writes `rope_parameters`."""
    stated = {
        "rope_theta": 10_000.0,
        "original_max_position_embeddings": settings.get("max_position_embeddings"),
        **settings,
        **(settings.get("rope_scaling") or settings.get("rope_parameters") or {}),
    }
    variant = stated.get("rope_type") or stated.get("type") or "default"
    if variant not in ROPES:
        raise ModelError(
            f"the RoPE variant {variant!r} is not supported; these are: {', '.join(ROPES)}"
        )
    if (share := stated.get("partial_rotary_factor")) not in (None, 1):
        raise ModelError(f"partial RoPE (partial_rotary_factor {share!r}) is not supported")
    stated["theta"] = stated["rope_theta"]
    rope = ROPES[variant]
    return rope(**{parameter.name: stated[parameter.name] for parameter in fields(rope)})
