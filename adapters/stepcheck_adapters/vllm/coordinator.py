"""vLLM's data-parallel coordinator, on a network whose messages can be late.

Idle ranks sleep between *waves*. A rank that gets a request tells the coordinator, which wakes the
others. Its real loop runs here in a greenlet, on sockets that are queues. Each link keeps its own
order, and takes `delay` steps, unless a rank is blocked until a message comes.
"""

import inspect
from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

from attrs import define, field
from greenlet import getcurrent, greenlet
from msgspec import msgpack
from vllm.v1.engine import EngineCoreOutputs, EngineCoreRequestType, coordinator, core_client
from vllm.v1.serial_utils import MsgpackEncoder

_FRONT_END_STARTS_WAVES = "FIRST_REQ" in inspect.getsource(core_client)
_SUBSCRIBE = b"\x01"
_HIGH_WATER_MARK = 1000


@define(eq=False)
class _Socket:
    send: Callable[[Any], object] = lambda message: None
    send_multipart: Callable[[Any], object] = lambda frames: None
    inbox: deque[bytes] = field(factory=deque)

    def recv(self) -> bytes:
        return self.inbox.popleft()


class _Poller(list[_Socket]):
    def register(self, socket: _Socket, flags: int) -> None:
        self.append(socket)

    def poll(self, timeout: float) -> list[tuple[_Socket, int]]:
        while not (ready := [(socket, 1) for socket in self if socket.inbox]):
            getcurrent().parent.switch()  # type: ignore[union-attr]
        return ready


# Its addresses are passed through as they are, so they may be the sockets.
coordinator.make_zmq_socket = lambda path, **_: nullcontext(path)
coordinator.zmq = SimpleNamespace(
    **vars(coordinator.zmq) | {"Poller": _Poller, "Context": lambda: None}
)
coordinator.set_process_title = lambda title: None

_Link = deque[tuple[int, Callable[[], object]]]
"""The messages under way, each with the step at which it is due and what delivers it."""


class Coordinator:
    def __init__(self, ranks: int, delay: int) -> None:
        self.wave, self._running = 0, False
        """As the front end last heard."""
        self._delay, self._now = delay, 0
        self._links: dict[tuple[str, int], _Link] = {}
        self._inputs: list[Callable[[Any], object]] = []
        self._outputs: list[Callable[[], list[EngineCoreOutputs]]] = []
        self._encode = MsgpackEncoder().encode
        self._front, self._from_ranks = _Socket(send=self._tell_the_front_end), _Socket()
        to_ranks = _Socket(send_multipart=self._tell_the_ranks, inbox=deque([_SUBSCRIBE] * ranks))
        loop = coordinator.DPCoordinatorProc(ranks).process_input_socket
        self._process = greenlet(partial(loop, self._front, self._from_ranks, to_ranks))
        self._process.switch()

    def connect(
        self, put: Callable[[Any], object], take: Callable[[], list[EngineCoreOutputs]]
    ) -> None:
        """The next rank's input queue, and what takes its messages for the coordinator."""
        self._inputs.append(put)
        self._outputs.append(take)

    def request_sent(self, rank: int) -> None:
        if _FRONT_END_STARTS_WAVES and not self._running:
            self._running, message = True, msgpack.encode((rank, self.wave))
            self._send(("from the front end", 0), partial(self._hear, self._front, message))

    def pass_a_step(self) -> None:
        self._collect()
        while due := [link for link in self._links.values() if link and link[0][0] <= self._now]:
            due[0].popleft()[1]()
        self._now += 1

    def hurry(self) -> bool:
        """Deliver one message early, if there is any. Rank 0's, which end waves, go last."""
        self._collect()
        busy = [name for name, link in self._links.items() if link]
        if busy:
            self._links[max(busy, key=lambda name: name[1])].popleft()[1]()
        return bool(busy)

    def close(self) -> None:
        self._process.parent = getcurrent()
        self._process.throw()

    def _collect(self) -> None:
        for rank, take in enumerate(self._outputs):
            for message in take():
                encoded = bytes(self._encode(message)[0])
                self._send(("from", rank), partial(self._hear, self._from_ranks, encoded))

    def _send(self, link: tuple[str, int], deliver: Callable[[], object]) -> None:
        self._links.setdefault(link, deque(maxlen=_HIGH_WATER_MARK)).append(
            (self._now + self._delay, deliver)
        )

    def _hear(self, socket: _Socket, message: bytes) -> None:
        socket.inbox.append(message)
        self._process.parent = getcurrent()
        self._process.switch()

    def _tell_the_ranks(self, frames: tuple[bytes, bytes]) -> None:
        message = EngineCoreRequestType(frames[0]), msgpack.decode(frames[1])
        for rank, put in enumerate(self._inputs):
            self._send(("to", rank), partial(put, message))

    def _tell_the_front_end(self, message: bytes) -> None:
        def hear() -> None:
            _, self.wave, self._running = msgpack.decode(message)

        self._send(("to the front end", -1), hear)
