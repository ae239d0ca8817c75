"""All that the executor does differently on CUDA. Only `Download.wait` and a capture wait."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

Work: TypeAlias = Callable[[], Tensor]
Capture: TypeAlias = Callable[[Work], Work]
"""Records work. A replay reads the same buffers, and gives a tensor that the next may overwrite."""


def send(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pageable memory would wait for the batches in flight, so this one is pinned."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Download:
    """A tensor on its way to the host. It does not queue behind batches launched later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._arrival = None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> list[int]:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tensor.tolist()


def graph_capture(device: torch.device) -> Capture | None:
    """The way to record graphs on `device`, if it has one. They share one pool of memory."""
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

    def capture(work: Work) -> Work:
        # Triton compiles and cuBLAS sets up on first use, and neither may happen in a capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as NCCL's watchdog, may call CUDA meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture
