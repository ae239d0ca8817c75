"""NIXL's agent, its handshake and its clock, played over the suite's transfers. No socket opens.

One step is one second. A notification is a message, which may be late. A heartbeat is delivered at
once, since vLLM assumes that one which was sent has arrived.
"""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from attrs import define
from msgspec import msgpack
from vllm.distributed.kv_transfer.kv_connector.v1.nixl import (
    base_scheduler,
    base_worker,
    pull_scheduler,
    pull_worker,
    push_scheduler,
    push_worker,
)

from stepcheck_adapters.vllm.connectors.site import site
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Transfer

_STATES = {None: "PROC", True: "DONE", False: "ERR"}
_EPOCH = 1000.0


class Network:
    current: "Network"
    """vLLM reads the clock and opens its side channel through globals."""

    def __init__(self, executor: Executor, loses_notices: bool) -> None:
        Network.current = self
        self.executor, self.loses_notices = executor, loses_notices
        self.now = _EPOCH
        self.inboxes: dict[int, list[bytes]] = {}
        self.workers: dict[int, Any] = {}
        """The worker's half of each rank's connector."""
        self._on_arrival: dict[int, Callable[[], object]] = {}

    @property
    def in_flight(self) -> int:
        return len(self._on_arrival)

    def send(self, transfer: Transfer, on_arrival: Callable[[], object]) -> int:
        number = self.executor.transfer(transfer)
        self._on_arrival[number] = on_arrival
        return number

    def pass_a_second(self) -> None:
        self.now += 1
        for number in list(self._on_arrival):
            if (ok := self.executor.poll(number)) is not None:
                on_arrival = self._on_arrival.pop(number)
                if ok:
                    on_arrival()


def port_of(rank: int) -> int:
    return rank + 1


@define
class _Handle:
    transfer: Transfer
    peer: int
    notice: bytes
    number: int = -1


class _Agent:
    """An agent's name is its rank."""

    def __init__(self, name: str, config: object) -> None:
        self._network, self._rank = Network.current, site().rank
        self._network.inboxes[self._rank] = []

    def get_agent_metadata(self) -> bytes:
        return str(self._rank).encode()

    def add_remote_agent(self, metadata: bytes) -> str:
        return metadata.decode()

    def check_remote_metadata(self, agent: str) -> bool:
        return True

    def prep_xfer_dlist(
        self, agent: str, descriptors: Any, *arguments: Any, **keywords: Any
    ) -> int:
        """With one layer, a descriptor's index is its block."""
        return self._rank if agent == "NIXL_INIT_AGENT" else int(agent)

    def make_prepped_xfer(
        self,
        operation: str,
        own: int,
        own_ids: Any,
        peer: int,
        peer_ids: Any,
        notif_msg: bytes = b"",
    ) -> _Handle:
        pairs = [(int(mine), int(theirs)) for mine, theirs in zip(own_ids, peer_ids, strict=True)]
        if operation == "READ":
            return _Handle(
                Transfer(peer, own, [p[::-1] for p in pairs], may_fail=True), peer, notif_msg
            )
        return _Handle(Transfer(own, peer, pairs, may_fail=True), peer, notif_msg)

    def transfer(self, handle: _Handle) -> None:
        handle.number = self._network.send(
            handle.transfer, lambda: self.send_notif(handle.peer, handle.notice)
        )

    def check_xfer_state(self, handle: _Handle) -> str:
        return _STATES[self._network.executor.poll(handle.number)]

    def send_notif(self, agent: str | int, notif_msg: bytes) -> None:
        network, inbox = self._network, self._network.inboxes[int(agent)]
        if notif_msg.startswith(base_worker.HB_NOTIF_PREFIX.encode()):
            inbox.append(notif_msg)
        else:
            message = Transfer(self._rank, int(agent), may_fail=network.loses_notices)
            network.send(message, lambda: inbox.append(notif_msg))

    def get_new_notifs(self) -> dict[str, list[bytes]]:
        inbox = self._network.inboxes[self._rank]
        notices, inbox[:] = inbox[:], []
        return {"peer": notices}

    def __getattr__(self, name: str) -> Callable[..., None]:
        """Registering and releasing memory, and telemetry."""
        return lambda *arguments, **keywords: None


class _Handshakes:
    """In place of the thread that makes them. Each takes as long as a message."""

    def __init__(self, **keywords: object) -> None:
        self._network, self._rank = Network.current, site().rank

    def submit(self, call: Callable[..., object], *arguments: object) -> Future[object]:
        future: Future[object] = Future()
        self._network.send(
            Transfer(self._rank, self._rank), lambda: future.set_result(call(*arguments))
        )
        return future

    def shutdown(self, wait: bool) -> None:
        pass


class _Backend:
    """The attention backend, which peers compare by name."""

    get_name = staticmethod(lambda: "PLAYED")
    full_cls_name = staticmethod(lambda: (__name__, "_Backend"))


@contextmanager
def _side_channel(kind: object, path: str) -> Iterator[SimpleNamespace]:
    network, port = Network.current, int(path.rpartition(":")[2])
    peer = next(worker for rank, worker in network.workers.items() if port_of(rank) == port)
    reply = [msgpack.encode(peer.get_handshake_metadata()), msgpack.encode(network.now)]
    yield SimpleNamespace(setsockopt=_nothing, send=_nothing, recv_multipart=lambda: reply)


def _nothing(*arguments: object, **keywords: object) -> None:
    pass


def _now() -> float:
    return Network.current.now


def turn_the_push_thread(worker: Any) -> None:
    """Once through its loop."""
    worker._push_writer_stop.is_set = iter((False, True)).__next__
    worker._push_writer_loop()


for _module in (
    base_scheduler,
    base_worker,
    pull_scheduler,
    pull_worker,
    push_scheduler,
    push_worker,
):
    _module.time = SimpleNamespace(perf_counter=_now, monotonic=_now)
vars(base_worker).update(
    NixlWrapper=_Agent,
    nixl_agent_config=None,
    check_nixl_version=_nothing,
    ThreadPoolExecutor=_Handshakes,
    zmq_ctx=_side_channel,
    get_tensor_model_parallel_rank=lambda: 0,
    get_tensor_model_parallel_world_size=lambda: 1,
    get_current_attn_backends=lambda config: [_Backend],
    select_common_block_size=lambda size, *others: size,
    current_platform=SimpleNamespace(
        device_type="cuda",
        get_nixl_memory_type=lambda: "VRAM",
        set_device=_nothing,
        is_rocm=lambda: False,
    ),
)
push_worker.threading = SimpleNamespace(
    Lock=threading.Lock,
    Thread=lambda **keywords: SimpleNamespace(start=_nothing, join=_nothing),
    Event=lambda: SimpleNamespace(set=_nothing, clear=_nothing, wait=_nothing),
)
