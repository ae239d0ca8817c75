"""The two ways to get a model: from a checkpoint, or from a seed."""

from pathlib import Path

import torch
from torch import Tensor

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.checkpoint import (
    OTHER_FILES,
    SETTINGS_FILES,
    Checkpoint,
    locate,
    read_config,
)
from stepcheck_reference.torch.errors import ModelError
from stepcheck_reference.torch.model import Llama

TINY = ModelConfig(
    vocab_size=32_000,
    hidden_size=32,
    intermediate_size=64,
    num_layers=2,
    num_heads=4,
    num_kv_heads=2,
    head_size=16,
    max_position_embeddings=1 << 17,
)
"""It has two layers, since the first one's KV depends on a token and its position alone."""


def load_model(
    id_or_folder: str | Path,
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
) -> Llama:
    """Load a Llama-family model from a local folder or the Hugging Face hub.

    It goes to CUDA where there is one. `dtype` defaults to the checkpoint's there, and to fp32 on
    a CPU.
    """
    device = _choose(device)
    if dtype is None and device.type == "cpu":
        dtype = torch.float32
    try:
        # The config comes first, so that no weights are downloaded for a model that is refused.
        config = read_config(locate(id_or_folder, SETTINGS_FILES))
        folder = locate(id_or_folder, SETTINGS_FILES + OTHER_FILES)
        checkpoint = Checkpoint(folder, dtype, device)
        model = Llama(config, checkpoint, folder)
        checkpoint.check_all_taken()
    except ModelError as error:
        raise ModelError(f"cannot load {id_or_folder}: {error}") from error
    except torch.OutOfMemoryError as error:
        raise ModelError(f"cannot load {id_or_folder}: it does not fit on {device}") from error
    return model


def random_model(
    config: ModelConfig = TINY,
    *,
    seed: int = 0,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
) -> Llama:
    """A model for tests. A seed gives the same weights on every device."""
    return Llama(config, RandomWeights(seed, dtype, _choose(device)))


class RandomWeights:
    """Each product keeps unit variance, so attention weighs as much in the logits as the token.

    With the usual small initial weights, a wrong entry in the cache would hide in rounding errors.
    """

    def __init__(self, seed: int, dtype: torch.dtype, device: torch.device) -> None:
        self._generator = torch.Generator().manual_seed(seed)
        self._dtype, self._device = dtype, device

    def __contains__(self, name: str) -> bool:
        return False

    def take(self, name: str, *shape: int) -> Tensor:
        noise = torch.randn(shape, generator=self._generator)
        tensor = 1 + noise / 10 if len(shape) == 1 else noise * shape[1] ** -0.5
        return tensor.to(self._device, self._dtype)


def _choose(device: torch.device | str | None) -> torch.device:
    return torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
