"""Finding a Hugging Face checkpoint, and reading its files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.config_file import read_architecture
from stepcheck_reference.torch.errors import ModelError
from stepcheck_reference.torch.generation_file import add_generation

SETTINGS_FILES = ["config.json", "generation_config.json", "adapter_config.json"]
OTHER_FILES = [
    "model*.safetensors",
    "model.safetensors.index.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
PLAIN_TYPES = torch.float64, torch.float32, torch.float16, torch.bfloat16


def locate(id_or_folder: str | Path, files: list[str]) -> Path:
    """The local folder of a model. Of one on the hub, `files` are downloaded."""
    path = Path(id_or_folder).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ModelError("this is a file; name the folder that holds config.json")
    try:
        return Path(snapshot_download(str(id_or_folder), allow_patterns=files))
    except HFValidationError as error:
        raise ModelError("no such folder") from error
    except Exception as error:  # The hub's errors share no base with its HTTP client's.
        reason = str(error).strip().partition("\n")[0].removeprefix("Got: ") or type(error).__name__
        raise ModelError(f"no such folder, and the Hugging Face hub gave: {reason}") from error


def read_config(folder: Path) -> ModelConfig:
    if (folder / "adapter_config.json").exists():
        raise ModelError("an adapter (adapter_config.json) is not supported; merge it first")
    architecture, generation = folder / "config.json", folder / "generation_config.json"
    with _making_sense_of(architecture):
        config = read_architecture(read_json(architecture))
    # As in transformers, the second file replaces all that the first says about generating.
    source = generation if generation.exists() else architecture
    with _making_sense_of(source):
        return add_generation(config, read_json(source))


class Checkpoint:
    """The safetensors files of a folder. Tensors are read one at a time, to spare memory."""

    def __init__(self, folder: Path, dtype: torch.dtype | None, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._files: dict[str, Any] = {}
        for path in _shards(folder):
            with _reading(path):
                file: Any = safe_open(path, "pt")
            self._files |= dict.fromkeys(file.keys(), file)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def take(self, name: str, *shape: int) -> Tensor:
        if name not in self._files:
            raise ModelError(f"the weights have no tensor {name}")
        tensor: Tensor = self._files.pop(name).get_tensor(name)
        if tensor.shape != shape:
            raise ModelError(
                f"{name} has the shape {tuple(tensor.shape)}; config.json says {shape}"
            )
        if tensor.dtype not in PLAIN_TYPES:
            raise ModelError(f"{name} is stored as {tensor.dtype}, which is not supported")
        # Unless told otherwise, follow the first tensor: some checkpoints keep their norms in fp32.
        self._dtype = self._dtype or tensor.dtype
        return tensor.to(self._device, self._dtype, copy=True)

    def check_all_taken(self) -> None:
        """A tensor that is left over belongs to a computation that we would leave out."""
        for name in self._files:
            if not name.endswith("rotary_emb.inv_freq"):
                raise ModelError(f"the weights have a tensor that config.json does not use: {name}")


def _shards(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists() or not index.exists():
        return [single]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ModelError(f"{index.name} has no 'weight_map'")
    return sorted({folder / str(name) for name in shards.values()})


def read_json(path: Path) -> dict[str, Any]:
    with _reading(path):
        contents = json.loads(path.read_bytes())
    if not isinstance(contents, dict):
        raise ModelError(f"{path.name} does not hold a JSON object")
    return contents


@contextmanager
def _making_sense_of(path: Path) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelError(f"{path.name} has no {error}") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise ModelError(f"{path.name} is invalid: {error}") from error


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise ModelError(f"{path.name} is missing") from error
    except (OSError, RecursionError, SafetensorError, ValueError) as error:
        raise ModelError(f"{path.name} cannot be read: {error}") from error
