"""One layer's weights, from tensors with Hugging Face's names."""

from typing import Protocol, Self

import torch
from attrs import frozen
from torch import Tensor

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.linear import Linear, prepare_linear


class Weights(Protocol):
    """A source of tensors."""

    def __contains__(self, name: str) -> bool:
        """Asked only of the two tensors that a model may tie."""

    def take(self, name: str, *shape: int) -> Tensor: ...


@frozen(eq=False)
class Layer:
    window: int | None
    attention_norm: Tensor
    query_key_value: Linear
    head_norms: Tensor | None
    """`[2, head_size]`: for queries and for keys."""
    output: Linear
    attention_output_norm: Tensor | None
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    mlp_output_norm: Tensor | None

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights, number: int) -> Self:
        prefix = f"model.layers.{number}"
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size

        def norm(name: str, size: int = hidden) -> Tensor:
            return take_norm(config, weights, f"{prefix}.{name}", size)

        def fuse(module: str, inputs: int, **outputs: int) -> Linear:
            """Projections of the same input, as one product."""
            sizes = {f"{prefix}.{module}.{name}": size for name, size in outputs.items()}
            weight = torch.cat([weights.take(f"{at}.weight", sizes[at], inputs) for at in sizes])
            if config.biases.isdisjoint(outputs):
                return prepare_linear(weight)
            bias = torch.cat([weights.take(f"{at}.bias", sizes[at]) for at in sizes])
            return prepare_linear(weight, bias)

        head_norms = attention_output_norm = mlp_output_norm = None
        if config.head_norms:
            head_norms = torch.stack(
                [norm(f"self_attn.{of}_norm", config.head_size) for of in "qk"]
            )
        mlp_norm_name = "post_attention_layernorm"
        if config.output_norms:  # Here that name means what it says.
            attention_output_norm = norm("post_attention_layernorm")
            mlp_norm_name = "pre_feedforward_layernorm"
            mlp_output_norm = norm("post_feedforward_layernorm")
        return cls(
            window=config.layer_windows[number],
            attention_norm=norm("input_layernorm"),
            query_key_value=fuse("self_attn", hidden, q_proj=queries, k_proj=keys, v_proj=keys),
            head_norms=head_norms,
            output=fuse("self_attn", queries, o_proj=hidden),
            attention_output_norm=attention_output_norm,
            mlp_norm=norm(mlp_norm_name),
            gate_up=fuse("mlp", hidden, gate_proj=inner, up_proj=inner),
            down=fuse("mlp", inner, down_proj=hidden),
            mlp_output_norm=mlp_output_norm,
        )


def take_norm(config: ModelConfig, weights: Weights, name: str, size: int) -> Tensor:
    """At least in fp32, or adding the offset would round the weight away."""
    weight = weights.take(f"{name}.weight", size)
    return weight.to(torch.promote_types(weight.dtype, torch.float32)) + config.norm_offset
