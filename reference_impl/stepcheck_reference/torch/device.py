"""All that the executor does differently on CUDA. Only `Download.wait` and a capture wait."""

import gc
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

Work: TypeAlias = Callable[[], Tensor]
Capture: TypeAlias = Callable[[Work], Work]
"""Records work. A replay reads the same buffers, and gives a tensor that the next may overwrite."""


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the thread's current GPU, which need not be the model's."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


def zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, a page of them takes memory only once it is written."""
    if device.type != "cpu":
        return torch.zeros(shape, dtype=dtype, device=device)
    memory = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)
    return torch.from_numpy(memory).view(dtype).view(shape)


class Download:
    """A tensor on its way to the host. It does not queue behind batches launched later."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor.to("cpu", non_blocking=True)
        self._arrival = None
        if tensor.is_cuda:
            self._arrival = torch.cuda.current_stream(tensor.device).record_event()

    def wait(self) -> np.ndarray:
        if self._arrival is not None:
            self._arrival.synchronize()
        return self._tensor.numpy()


def graph_capture(device: torch.device) -> Capture | None:
    """The way to record graphs on `device`, if it has one. They share one pool of memory."""
    if device.type != "cuda":
        return None
    pool, stream = torch.cuda.graph_pool_handle(), _capture_stream(device)

    def capture(work: Work) -> Work:
        # Triton compiles and cuBLAS sets up on first use, and neither may happen in a capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        # Other threads of the program may call CUDA meanwhile.
        with _no_collection(), torch.cuda.graph(graph, pool, stream, "thread_local"):
            output = work()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    return capture


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for good. Torch deals out streams from a ring of 32, so a new one may be in use."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@contextmanager
def _no_collection() -> Iterator[None]:
    """If the collector freed an old executor's graph during a capture, CUDA would void it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
