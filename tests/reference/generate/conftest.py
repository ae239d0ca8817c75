"""A tiny checkpoint on disk: random weights, and a tokenizer with one token for each byte."""

import json

import pytest

SPECIAL = ["<s>", "</s>", "<|turn|>"]
TEMPLATE = """\
{{ bos_token }}{% for message in messages %}
  {% generation %}{{ message | tojson }}{% endgeneration %}
<|turn|>
{% endfor %}
{% if add_generation_prompt %}assistant:{% endif %}
"""
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 259,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
# So many that the random model meets them: some prompts stop early, and not all on the first.
STOPS = [1, *range(40, 48)]
LAYER = {
    "self_attn.q_proj": (32, 32),
    "self_attn.k_proj": (16, 32),
    "self_attn.v_proj": (16, 32),
    "self_attn.o_proj": (32, 32),
    "mlp.gate_proj": (64, 32),
    "mlp.up_proj": (64, 32),
    "mlp.down_proj": (32, 64),
    "input_layernorm": (32,),
    "post_attention_layernorm": (32,),
}


def save_weights(folder):
    import torch
    from safetensors.torch import save_file

    shapes = {"model.embed_tokens": (259, 32), "model.norm": (32,), "lm_head": (259, 32)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in LAYER.items()}
    choices = torch.Generator().manual_seed(0)
    weights = {
        f"{name}.weight": (len(shape) == 1) + 0.2 * torch.randn(shape, generator=choices)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def save_tokenizer(folder):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.enable_truncation(5)  # Left over from training, as in some published files.
    tokenizer.save(str(folder / "tokenizer.json"))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("checkpoint")
    save_weights(folder)
    save_tokenizer(folder)
    files = {
        "config.json": CONFIG,
        "generation_config.json": {"eos_token_id": STOPS, "pad_token_id": 1},
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>"},
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="session")
def prompts():
    shared = "The quick brown fox jumps over "
    endings = ["the dog", "it", "a log", "<b> & 'é'"]
    return [shared + ending for ending in endings] + ["a", " 日本語 ", "ab " * 12, "Hi", "Hi"]
