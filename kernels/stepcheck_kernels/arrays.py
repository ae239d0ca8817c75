"""Integer arrays that are worked out on the host, and then sent to the device."""

import numpy as np
import torch
from torch import Tensor


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the batches in flight, so this one is pinned."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def spread(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whose each thing is, and its place there: `[2, 1]` gives `[0, 0, 1]` and `[0, 1, 0]`."""
    owners = np.arange(len(counts)).repeat(counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
