"""Tiny checkpoints that transformers writes give the logits that transformers gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepcheck_reference.torch import ModelError, load_model, random_model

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


def check(folder, expected):
    logits = load_model(folder).dense_logits(TOKENS)
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    return folder, save(folder)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "model")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": True},
        {"head_dim": 32, "num_key_value_heads": 3, "rms_norm_eps": 0.01},
        {"attention_bias": True, "mlp_bias": True, "intermediate_size": 1400},
        {"shard_size": "20KB"},
        {"family": "mistral", "sliding_window": None},
        {"family": "qwen2"},
    ],
    ids=str,
)
def test_logits(tmp_path, settings):
    check(tmp_path, save(tmp_path, **settings))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in settings)


@pytest.mark.parametrize("rope", [{"rope_type": "default", "rope_theta": 500.0}, LINEAR, LLAMA3])
def test_rope_in_every_spelling(tmp_path, rope):
    expected = save(tmp_path, rope_parameters=dict(rope))
    check(tmp_path, expected)
    for key in "rope_type", "type":
        scaling = {name: value for name, value in rope.items() if not name.startswith("rope_")}
        scaling = scaling | {key: rope["rope_type"]} if scaling else None
        edit(tmp_path / "config.json", rope_parameters=..., rope_theta=500, rope_scaling=scaling)
        check(tmp_path, expected)


def test_a_stored_head_wins_over_a_claim_that_it_is_tied(folder):
    edit(folder / "config.json", tie_word_embeddings=True)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    check(folder, peer(torch.tensor([TOKENS])).logits[0])


def test_a_config_as_an_editor_saves_it(folder, original):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    check(folder, original[1])


def test_what_a_model_tells(folder):
    edit(folder / "generation_config.json", eos_token_id=[4, 9])
    weights = load_file(folder / "model.safetensors")
    save_file({name: weights[name].bfloat16() for name in weights}, folder / "model.safetensors")
    model = load_model(str(folder))
    assert (model.folder, model.config.eos_token_ids) == (folder, (4, 9))
    assert model.device.type == ("cuda" if torch.cuda.is_available() else "cpu")
    assert model.dtype == (torch.bfloat16 if torch.cuda.is_available() else torch.float32)
    assert load_model(folder, dtype=torch.float16).dtype == torch.float16


def refusal(folder):
    with pytest.raises(ModelError) as caught:
        load_model(folder)
    assert str(folder) in str(caught.value)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "'GPT2LMHeadModel'"),
        ({"model_type": "gemma", "architectures": ...}, "'gemma'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "mistral", "architectures": ..., "sliding_window": 8}, "sliding-window"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "'yarn'"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        ({"rope_scaling": {"type": "linear"}}, "has no 'factor'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_act": "gelu"}, "'gelu'"),
        ({"quantization_config": {"quant_method": "awq"}}, "'awq'"),
        ({"vocab_size": ...}, "has no 'vocab_size'"),
        ({"vocab_size": "50"}, "vocab_size must be a positive integer"),
        ({"hidden_size": "48", "head_dim": ...}, "hidden_size must be a positive integer"),
        ({"eos_token_id": "</s>"}, "eos_token_id must be an integer"),
        ({"num_key_value_heads": 2}, "3 heads cannot share 2"),
        ({"vocab_size": 51}, "model.embed_tokens.weight has the shape (50, 48)"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2."),
        ({"num_hidden_layers": 1}, "does not use: model.layers.1."),
    ],
)
def test_what_would_run_wrongly_is_refused_by_name(folder, changes, named):
    edit(folder / "config.json", **changes)
    (folder / "generation_config.json").unlink()
    assert named in refusal(folder)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    assert f"{name} cannot be read" in refusal(folder)
    assert "this is a file" in refusal(folder / name)
    (folder / name).unlink()
    assert f"{name} is missing" in refusal(folder)
    assert "no such folder" in refusal(folder / name)


def test_a_model_that_the_hub_cannot_give_is_named(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "no such folder, and the Hugging Face hub gave" in refusal("nobody/nothing")


def test_random_weights_follow_the_seed():
    first, again, other = (random_model(seed=seed).dense_logits([5, 6]) for seed in (1, 1, 2))
    assert first.shape == (2, 32_000)
    assert torch.equal(first, again)
    assert not torch.allclose(first, other)
