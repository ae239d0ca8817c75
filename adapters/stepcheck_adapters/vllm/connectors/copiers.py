"""The lowest layers of vLLM's two offloading connectors, with the suite in place of CUDA."""

from types import SimpleNamespace
from typing import Any

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.simple_kv_offload import worker as simple

from stepcheck_adapters.vllm.connectors.site import site
from stepcheck_spec.records import Transfer


class _Copier(OffloadingWorker):
    """Each of its three streams waits for the compute stream, as in `CPUOffloadingWorker`."""

    def __init__(self, caches: Any, blocks_per_chunk: int) -> None:
        self._suite, self._rank, _ = site()
        self._pool, self._per_chunk = caches.tensors[0].tensor, blocks_per_chunk
        self._jobs: dict[int, int] = {}

    def submit_store(self, job_id: int, device_ptrs: Any, dst_spec: Any) -> bool:
        pairs = self._pairs(device_ptrs, dst_spec)
        return self._start(job_id, (self._rank, f"host {self._rank}"), pairs, "store")

    def submit_load(
        self, job_id: int, src_spec: Any, device_ptrs: Any, expedited: bool = False
    ) -> bool:
        pairs = [(host, device) for device, host in self._pairs(device_ptrs, src_spec)]
        stream = "expedited" if expedited else "load"
        return self._start(job_id, (f"host {self._rank}", self._rank), pairs, stream)

    def get_finished(self) -> list[TransferResult]:
        polled = {job: self._suite.poll(number) for job, number in self._jobs.items()}
        self._jobs = {job: self._jobs[job] for job, ok in polled.items() if ok is None}
        return [TransferResult(job, ok) for job, ok in polled.items() if ok is not None]

    def wait(self, job_ids: set[int]) -> None:
        for job in sorted(job_ids & self._jobs.keys()):
            self._suite.poll(self._jobs[job], wait=True)

    def _pairs(self, device: Any, host: Any) -> list[tuple[int, int]]:
        """A chunk on the host has several blocks, and a job may begin in the middle of one."""
        start, stride = self._pool.data_ptr(), self._pool.stride(0)
        blocks = [(int(pointer) - start) // stride for pointer in device.ptrs]
        per_chunk = self._per_chunk
        places = [
            int(chunk) * per_chunk + at for chunk in host.block_ids for at in range(per_chunk)
        ]
        return list(zip(blocks, places[device.block_indices[0] % per_chunk :], strict=False))

    def _start(
        self, job: int, ends: tuple[Any, Any], pairs: list[tuple[int, int]], stream: str
    ) -> bool:
        may_fail = stream != "expedited"  # vLLM raises, by design, if such a one does.
        name = f"{stream} {self._rank}"
        transfer = Transfer(*ends, pairs, stream=name, after_batches=True, may_fail=may_fail)
        self._jobs[job] = self._suite.transfer(transfer)
        return True


class PlayedSpec(CPUOffloadingSpec):
    """`OffloadingConnector` loads this by its `spec_module_path`."""

    BLOCK_SIZE_ALIGNMENT = 1

    def get_worker(self, kv_caches: Any) -> OffloadingWorker:
        return _Copier(kv_caches, self.blocks_per_chunk)


class _Backend:
    """For `SimpleCPUOffloadConnector`, which has no way to hear of a failure."""

    def __init__(self) -> None:
        self._suite, self._rank, _ = site()

    def launch_copy(
        self,
        src_blocks: list[int],
        dst_blocks: list[int],
        is_store: bool,
        event_idx: int,
        events_list: list[Any],
        wait_event: object = None,
    ) -> None:
        device, host = self._rank, f"host {self._rank}"
        ends: tuple[Any, Any] = (device, host) if is_store else (host, device)
        pairs = zip(src_blocks, dst_blocks, strict=True)
        transfer = Transfer(*ends, pairs, stream=str(ends), after_batches=wait_event is not None)
        number, poll = self._suite.transfer(transfer), self._suite.poll
        event = SimpleNamespace(
            query=lambda: poll(number) is not None, synchronize=lambda: poll(number, wait=True)
        )
        events_list.append((event_idx, event))


def _register_kv_caches(worker: Any, caches: object) -> None:
    worker._backend = _Backend()


simple.SimpleCPUOffloadWorker.register_kv_caches = _register_kv_caches
simple.torch = SimpleNamespace(
    Event=lambda: SimpleNamespace(record=lambda stream: None),
    cuda=SimpleNamespace(current_stream=lambda: None),
)
