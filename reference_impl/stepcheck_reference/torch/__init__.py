"""A real model behind the contract's `Executor`. It needs the extra `stepcheck[torch]`."""

from stepcheck_reference.torch.architecture import ModelConfig
from stepcheck_reference.torch.errors import ModelError
from stepcheck_reference.torch.executor import TorchExecutor
from stepcheck_reference.torch.loading import load_model, random_model
from stepcheck_reference.torch.model import Llama
from stepcheck_reference.torch.sampling import Sampling

__all__ = [
    "Llama",
    "ModelConfig",
    "ModelError",
    "Sampling",
    "TorchExecutor",
    "load_model",
    "random_model",
]
