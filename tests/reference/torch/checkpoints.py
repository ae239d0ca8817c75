"""Tiny checkpoints that transformers writes, with seeded weights."""

import json

import pytest
import torch

transformers = pytest.importorskip("transformers")

SIZES = {
    "vocab_size": 50,
    "hidden_size": 48,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 64,
}
GEMMA = {
    "family": "gemma3_text",
    "head_dim": 16,
    "query_pre_attn_scalar": 9,
    "num_hidden_layers": 3,
    "sliding_window": 6,
    "sliding_window_pattern": 2,
}
TOKENS = [number * 7 % 50 for number in range(60)]


def save(folder, family="llama", shard_size="1GB", **settings):
    """Write a checkpoint, and return its logits for `TOKENS`."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    peer = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in peer.parameters():
        parameter += torch.randn_like(parameter) / 7
    peer.save_pretrained(folder, max_shard_size=shard_size)
    return peer(torch.tensor([TOKENS])).logits[0]


def edit(path, **changes):
    settings = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in settings.items() if value != ...}))


def load_peer(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)


def greedy(peer, prompt, count):
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    tokens = peer.generate(ids, attention_mask=torch.ones_like(ids), **options)
    return tokens[0, len(prompt) :].tolist()
