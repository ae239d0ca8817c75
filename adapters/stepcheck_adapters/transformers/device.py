"""Let async batching and offloading, which ask for an accelerator, start on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers.generation.continuous_batching import input_outputs


class _Immediate:
    """A stream or an event on a device that has always finished its work."""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    def _nothing_to_wait_for(self, *arguments: object) -> None:
        pass

    record_event = wait_event = synchronize = _nothing_to_wait_for


@contextmanager
def as_accelerator() -> Iterator[None]:
    empty = torch.empty

    def unpinned(*size: Any, pin_memory: bool = False, **keywords: Any) -> torch.Tensor:
        return empty(*size, **keywords).zero_()

    with (
        patch.object(input_outputs.ContinuousBatchingAsyncIOs, "_supported_device_types", ["cpu"]),
        patch.multiple(input_outputs, create_device_stream=_Immediate),
        patch.multiple(torch, Event=_Immediate, empty=unpinned),
    ):
        yield


on_the_cpu = patch.object(torch, "get_device_module", lambda *device: torch.cpu)
"""On a machine with a GPU, the engine would hand those streams to CUDA."""
