"""What a Hugging Face `generation_config.json` means: we follow a setting, or refuse it by name.

The exception is what the caller chooses anyway: the length, and whether and how to sample.
"""

from collections.abc import Mapping
from typing import Any

from attrs import evolve

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.errors import ModelError

UNSUPPORTED: dict[str, object] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "constraints": None,
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "force_words_ids": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_time": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
"""What else changes transformers' greedy tokens, each with a value that does not. Nor does null."""


def add_generation(config: ModelConfig, settings: Mapping[str, Any]) -> ModelConfig:
    """Raises `TypeError` or `ValueError` for a senseless setting."""
    stated = {name: value for name, value in settings.items() if value is not None}
    for name, neutral in UNSUPPORTED.items():
        if stated.get(name, neutral) != neutral:
            raise ModelError(f"the generation setting {name} is not supported")
    if stated.get("cache_implementation") == "quantized":
        raise ModelError("the generation setting cache_implementation 'quantized' is not supported")
    suppressed = _token_ids(stated, "suppress_tokens")
    return evolve(
        config,
        eos_token_ids=_token_ids(stated, "eos_token_id"),
        repetition_penalty=stated.get("repetition_penalty", 1.0),
        suppressed_tokens=tuple(token for token in suppressed if 0 <= token < config.vocab_size),
    )


def _token_ids(stated: Mapping[str, Any], name: str) -> tuple[int, ...]:
    given = stated.get(name, [])
    ids = tuple(given) if isinstance(given, list) else (given,)
    if not all(isinstance(token, int) for token in ids):
        raise ValueError(f"{name} must be an integer or a list of them, not {given!r}")
    return ids
