"""The forward pass over a flat list of tokens. Only attention knows whose they are."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, gelu, scaled_dot_product_attention, silu

from stepcheck_kernels import (
    RaggedBatch,
    activate,
    add_and_norm,
    paged_attention,
    rotate_and_write,
)
from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.layers import Layer, Weights, take_norm
from stepcheck_reference.torch.linear import prepare_linear

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


class LayerCache(NamedTuple):
    """One layer's KV, with where a batch writes it and where the batch reads it."""

    keys: Tensor
    values: Tensor
    write_slots: Tensor
    rows: RaggedBatch


class Llama:
    """A model's weights, for inference. Get one from `load_model` or `random_model`."""

    def __init__(self, config: ModelConfig, weights: Weights, folder: Path | None = None) -> None:
        self.config = config
        self.folder = folder
        """Where its tokenizer's files are, if it has any. Random weights have no folder."""
        table = config.vocab_size, config.hidden_size
        # A tied checkpoint may store either table. With both, a fine-tune has trained its own head.
        only_head = config.tied_embeddings and HEAD in weights and EMBEDDINGS not in weights
        tied = only_head or (config.tied_embeddings and HEAD not in weights)
        self._embeddings = weights.take(HEAD if only_head else EMBEDDINGS, *table)
        self.device, self.dtype = self._embeddings.device, self._embeddings.dtype
        self._layers = [Layer.build(config, weights, number) for number in range(config.num_layers)]
        self._final_norm = take_norm(config, weights, "model.norm", config.hidden_size)
        self._head = prepare_linear(self._embeddings if tied else weights.take(HEAD, *table))
        self._embedding_scale = torch.tensor(config.embedding_scale, dtype=self.dtype).item()
        self._frequencies = {
            window: config.rope_of(window).frequencies(config.head_size).to(self.device)
            for window in config.layer_windows
        }

    def hidden_states(
        self, tokens: Tensor, positions: Tensor, caches: Sequence[LayerCache]
    ) -> Tensor:
        """Nine launches a layer. Nothing here waits for the device, so a CUDA graph can hold it.

        Each addition to `hidden` is put off until the next norm, and shares its launch.
        """
        config, epsilon = self.config, self.config.norm_epsilon
        rotations = self._rotations(positions)
        hidden, update, update_norm = self._embed(tokens), None, None
        for layer, (keys, values, slots, rows) in zip(self._layers, caches, strict=True):
            hidden, normed = add_and_norm(
                hidden, update, layer.attention_norm, epsilon, update_norm
            )
            heads = layer.query_key_value(normed).view(len(tokens), -1, config.head_size)
            queries = rotate_and_write(
                keys, values, heads, rotations[layer.window], slots, layer.head_norms, epsilon
            )
            attended = paged_attention(queries, keys, values, rows, config.attention_scale)
            update, update_norm = layer.output(attended.flatten(1)), layer.attention_output_norm

            hidden, normed = add_and_norm(hidden, update, layer.mlp_norm, epsilon, update_norm)
            inner = activate(layer.gate_up(normed), config.activation)
            update, update_norm = layer.down(inner), layer.mlp_output_norm
        return add_and_norm(hidden, update, self._final_norm, epsilon, update_norm)[1]

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self._head(hidden), self.config.logit_cap
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits

    @torch.inference_mode()
    def dense_logits(self, tokens: Sequence[int]) -> Tensor:
        """`[len(tokens), vocab]` for one sequence, with no cache and none of our kernels."""
        rotations = self._rotations(torch.arange(len(tokens), device=self.device))
        hidden = self._embed(torch.as_tensor(tokens, device=self.device))
        for layer in self._layers:
            heads = layer.query_key_value(self._norm(hidden, layer.attention_norm))
            attended = self._attend_densely(layer, heads, rotations[layer.window])
            hidden += self._norm(layer.output(attended), layer.attention_output_norm)
            gate, up = layer.gate_up(self._norm(hidden, layer.mlp_norm)).chunk(2, dim=1)
            gate = (
                silu(gate) if self.config.activation == "silu" else gelu(gate, approximate="tanh")
            )
            hidden += self._norm(layer.down(gate * up), layer.mlp_output_norm)
        return self.logits(self._norm(hidden, self._final_norm))

    def _embed(self, tokens: Tensor) -> Tensor:
        return embedding(tokens, self._embeddings).mul_(self._embedding_scale)

    def _rotations(self, positions: Tensor) -> dict[int | None, Tensor]:
        """By a layer's window: cosines and sines, `[tokens, 2, head_size / 2]`."""
        rotations = {}
        for window, frequencies in self._frequencies.items():
            angles = positions[:, None] * frequencies
            rotation = torch.stack([angles.cos(), angles.sin()], dim=1)
            rotations[window] = rotation.mul_(self.config.rope_of(window).amplitude)
        return rotations

    def _norm(self, values: Tensor, weight: Tensor | None) -> Tensor:
        if weight is None:
            return values
        wide = values.to(weight.dtype)
        return torch.rms_norm(wide, weight.shape, weight, self.config.norm_epsilon).to(self.dtype)

    def _attend_densely(self, layer: Layer, heads: Tensor, rotation: Tensor) -> Tensor:
        config, length = self.config, len(heads)
        counts = [config.num_heads, config.num_kv_heads, config.num_kv_heads]
        heads = heads.view(1, length, -1, config.head_size).transpose(1, 2)
        queries, keys, values = torch.split(heads, counts, dim=1)
        if layer.head_norms is not None:
            queries, keys = map(self._norm, (queries, keys), layer.head_norms)
        cos, sin = rotation.unbind(1)
        queries, keys = (
            torch.cat([low * cos - high * sin, high * cos + low * sin], dim=3).to(self.dtype)
            for low, high in (queries.chunk(2, dim=3), keys.chunk(2, dim=3))
        )
        mask = None
        if layer.window:
            everything = torch.ones(length, length, dtype=torch.bool, device=self.device)
            mask = everything.tril().triu(1 - layer.window)
        attended = scaled_dot_product_attention(
            queries,
            keys,
            values,
            mask,
            0.0,
            mask is None,
            scale=config.attention_scale,
            enable_gqa=True,
        )
        return attended[0].transpose(0, 1).flatten(1)
