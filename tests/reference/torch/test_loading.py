"""Tiny checkpoints that transformers writes give the logits that transformers gives."""

import copy
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from stepcheck_reference.torch import ModelError, generation_file, load_model, random_model
from stepcheck_reference.torch.linear import prepare_linear
from tests.reference.torch.checkpoints import (
    GEMMA,
    LINEAR,
    LLAMA3,
    TOKENS,
    YARN,
    edit,
    load_peer,
    save,
    transformers,
)


def check(folder, expected):
    logits = load_model(folder).dense_logits(TOKENS)
    torch.testing.assert_close(logits.cpu(), expected, atol=1e-4, rtol=0)


def check_against_peer(folder):
    check(folder, load_peer(folder)(torch.tensor([TOKENS])).logits[0])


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
        {
            "family": "qwen2",
            "use_sliding_window": True,
            "sliding_window": 7,
            "max_window_layers": 1,
        },
        {"family": "qwen3", "head_dim": 8, "attention_bias": True},
        GEMMA | {"attention_bias": True, "final_logit_softcapping": 2.0},
        {"rope_parameters": YARN | {"attention_factor": 0.8, "beta_fast": 4, "truncate": False}},
        {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5, "beta_slow": 2}},
    ],
    ids=str,
)
def test_logits(tmp_path, settings):
    check(tmp_path, save(tmp_path, **settings))
    assert (tmp_path / "model.safetensors.index.json").exists() == ("shard_size" in settings)


@pytest.mark.parametrize(
    "rope", [{"rope_type": "default", "rope_theta": 500.0}, LINEAR, LLAMA3, YARN]
)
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
    check_against_peer(folder)


def test_a_tied_checkpoint_may_store_only_its_head(folder):
    edit(folder / "config.json", tie_word_embeddings=True)
    weights = load_file(folder / "model.safetensors")
    del weights["model.embed_tokens.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    check_against_peer(folder)


OLD_GEMMA = {"layer_types": ..., "rope_parameters": ..., "sliding_window_pattern": 3}


@pytest.mark.parametrize(
    ("saved", "changes"),
    [
        ({"rope_parameters": LLAMA3}, {"original_max_position_embeddings": 16}),
        ({"rope_parameters": YARN}, {"original_max_position_embeddings": 16, "beta_fast": 2}),
        (
            {"family": "mistral", "sliding_window": 5},
            {"layer_types": ["full_attention", "sliding_attention"]},
        ),
        ({"family": "mistral"}, {"attention_bias": True, "sliding_window": ...}),
        ({"family": "qwen2"}, {"sliding_window": 4, "layer_types": ...}),
        ({"family": "qwen3"}, {"head_dim": ..., "rope_parameters": ...}),
        (GEMMA, OLD_GEMMA | {"tie_word_embeddings": ..., "query_pre_attn_scalar": ...}),
        (GEMMA, OLD_GEMMA | {"rope_local_base_freq": 50, "rope_scaling": LINEAR}),
    ],
    ids=lambda settings: " ".join(settings),
)
def test_a_config_means_what_it_means_to_transformers(tmp_path, saved, changes):
    save(tmp_path, **copy.deepcopy(saved))
    edit(tmp_path / "config.json", **changes)
    check_against_peer(tmp_path)


def test_weights_of_16_bits_lose_nothing_in_fp32():
    torch.manual_seed(0)
    wide = torch.randn(300, 256) * torch.logspace(-5, 2, 256)
    for weight in (
        wide,
        wide.bfloat16().float(),
        wide.half().float(),
        wide.bfloat16().float() * 2**20,
    ):
        product = prepare_linear(weight)(torch.eye(256))
        torch.testing.assert_close(
            product.T, weight, rtol=0, atol=float(weight.abs().max()) * 2**-39
        )


@pytest.mark.parametrize(("generation", "stops"), [({}, ()), (None, (2,))])
def test_a_generation_file_replaces_the_configs_settings(folder, generation, stops):
    (folder / "generation_config.json").unlink()
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    assert load_model(folder).config.eos_token_ids == stops
    assert load_peer(folder).generation_config.eos_token_id == (stops[0] if stops else None)


def test_every_generation_setting_of_transformers_has_been_judged():
    followed = "eos_token_id repetition_penalty suppress_tokens cache_implementation"
    the_callers = """max_length max_new_tokens do_sample temperature top_k top_p min_p top_h
        typical_p epsilon_cutoff eta_cutoff"""
    only_with_beams = "early_stopping length_penalty diversity_penalty num_beam_groups low_memory"
    no_bearing = """use_cache cache_config max_cache_len renormalize_logits pad_token_id
        bos_token_id decoder_start_token_id return_dict_in_generate compile_config disable_compile
        continuous_batching_config prefill_chunk_size transformers_version"""
    speculation = """use_mtp prompt_lookup_num_tokens max_matching_ngram_size target_lookbehind
        speculation_type"""
    judged = " ".join([followed, the_callers, only_with_beams, no_bearing, speculation]).split()
    names = transformers.GenerationConfig().to_dict().keys() - {
        *judged,
        *generation_file.UNSUPPORTED,
    }
    assert [name for name in names if not re.search("^_|^output_|assistant", name)] == []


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
        ({"sliding_window": 8}, "sliding_window is not supported in a Llama"),
        ({"is_causal": False}, "is_causal"),
        ({"attention_chunk_size": 8}, "attention_chunk_size"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "'linear_attention'"),
        ({"attention_bias": True}, "no tensor model.layers.0.self_attn.q_proj.bias"),
        ({"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ({"num_beams": 4}, "num_beams"),
        ({"repetition_penalty": 0}, "repetition_penalty must be a positive number"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "'longrope'"),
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


@pytest.mark.parametrize("projection", ["self_attn.o_proj", "mlp.down_proj"])
def test_a_bias_that_the_config_does_not_declare_is_refused(folder, projection):
    name, path = f"model.layers.1.{projection}.bias", folder / "model.safetensors"
    save_file(load_file(path) | {name: torch.ones(48)}, path)
    assert f"does not use: {name}" in refusal(folder)


def test_an_adapter_is_refused(folder):
    (folder / "adapter_config.json").write_text("{}")
    assert "adapter_config.json" in refusal(folder)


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
