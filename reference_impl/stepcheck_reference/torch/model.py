"""The Llama forward pass over a flat list of tokens. Only attention knows whose they are."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol, Self, TypeAlias

import torch
from attrs import frozen
from torch import Tensor
from torch.nn.functional import embedding, rms_norm, scaled_dot_product_attention, silu

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.linear import Linear

Attend: TypeAlias = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's number and its queries, keys and values, each `[tokens, heads, head_size]`."""


class Weights(Protocol):
    """A source of tensors, by their Hugging Face names."""

    def __contains__(self, name: str) -> bool:
        """Asked only of the tensors that a model may do without."""

    def take(self, name: str, *shape: int) -> Tensor: ...


@frozen(eq=False)
class Layer:
    attention_norm: Tensor
    query_key_value: Linear
    output: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear

    @classmethod
    def build(cls, config: ModelConfig, weights: Weights, prefix: str) -> Self:
        hidden, inner = config.hidden_size, config.intermediate_size
        queries, keys = config.num_heads * config.head_size, config.num_kv_heads * config.head_size
        attention, mlp = f"{prefix}.self_attn", f"{prefix}.mlp"
        return cls(
            attention_norm=weights.take(f"{prefix}.input_layernorm.weight", hidden),
            query_key_value=_fuse(
                weights, attention, hidden, q_proj=queries, k_proj=keys, v_proj=keys
            ),
            output=_fuse(weights, attention, queries, o_proj=hidden),
            mlp_norm=weights.take(f"{prefix}.post_attention_layernorm.weight", hidden),
            gate_up=_fuse(weights, mlp, hidden, gate_proj=inner, up_proj=inner),
            down=_fuse(weights, mlp, inner, down_proj=hidden),
        )


def _fuse(weights: Weights, module: str, inputs: int, **outputs: int) -> Linear:
    """Projections of the same input, as one product."""
    sizes = {f"{module}.{name}": size for name, size in outputs.items()}
    weight = torch.cat([weights.take(f"{name}.weight", sizes[name], inputs) for name in sizes])
    if not any(f"{name}.bias" in weights for name in sizes):
        return Linear(weight)
    return Linear(weight, torch.cat([weights.take(f"{name}.bias", sizes[name]) for name in sizes]))


class Llama:
    """A model's weights, for inference. Get one from `load_model` or `random_model`."""

    def __init__(self, config: ModelConfig, weights: Weights, folder: Path | None = None) -> None:
        self.config = config
        self.folder = folder
        """Where its tokenizer's files are, if it has any. Random weights have no folder."""
        table = config.vocab_size, config.hidden_size
        self._embeddings = weights.take("model.embed_tokens.weight", *table)
        self.device, self.dtype = self._embeddings.device, self._embeddings.dtype
        self._layers = [
            Layer.build(config, weights, f"model.layers.{number}")
            for number in range(config.num_layers)
        ]
        self._final_norm = weights.take("model.norm.weight", config.hidden_size)
        # A fine-tune may have trained its own head and still say "tied".
        tied = config.tied_embeddings and "lm_head.weight" not in weights
        self._head = Linear(self._embeddings if tied else weights.take("lm_head.weight", *table))
        self._frequencies = config.rope.frequencies(config.head_size).to(self.device)

    def hidden_states(self, tokens: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the layers. Nothing here waits for the device, so a CUDA graph can hold it."""
        heads, kv_heads = self.config.num_heads, self.config.num_kv_heads
        rotate = self._rotation(positions)
        hidden = embedding(tokens, self._embeddings)
        for number, layer in enumerate(self._layers):
            projected = layer.query_key_value(self._norm(hidden, layer.attention_norm))
            projected = projected.view(len(tokens), -1, self.config.head_size)
            rotated, values = rotate(projected[:, :-kv_heads]), projected[:, -kv_heads:]
            attended = attend(number, rotated[:, :heads], rotated[:, heads:], values)
            hidden += layer.output(attended.flatten(1))
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, dim=1)
            hidden += layer.down(silu(gate).mul_(up))
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden, self._final_norm))

    @torch.inference_mode()
    def dense_logits(self, tokens: Sequence[int]) -> Tensor:
        """`[len(tokens), vocab]` for one sequence, with no cache and none of our kernels."""
        ids = torch.as_tensor(tokens, device=self.device)
        positions = torch.arange(len(ids), device=self.device)
        return self.logits(self.hidden_states(ids, positions, _attend_densely))

    def _norm(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return rms_norm(hidden, [self.config.hidden_size], weight, self.config.norm_epsilon)

    def _rotation(self, positions: Tensor) -> Callable[[Tensor], Tensor]:
        """Channel `i` of a head turns with channel `i + head_size / 2`."""
        angles = positions[:, None, None] * self._frequencies
        cos = angles.cos().repeat(1, 1, 2).to(self.dtype)
        sin = torch.cat([-angles.sin(), angles.sin()], dim=2).to(self.dtype)
        half = self.config.head_size // 2
        return lambda heads: heads.roll(half, dims=2).mul_(sin).addcmul_(heads, cos)


def _attend_densely(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    queries, keys, values = (heads.transpose(0, 1)[None] for heads in (queries, keys, values))
    attended = scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
    return attended[0].transpose(0, 1)
