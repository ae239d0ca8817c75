"""Ranks as real processes: the scheduler's `Collective`, over torch.distributed.

No one timeout can be short enough to notice a death and long enough for a slow forward pass. So
a thread takes each rank's place in the collectives. It hands in the rank's ballot as soon as
there is one, and otherwise says "busy" twice a second. Only silence counts as death.

Votes go over gloo even between GPUs. They are a few bytes that the host needs at once, and NCCL
would poll for them by the millisecond, under a watchdog that ends the process at a timeout.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from threading import Thread
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_BUSY, _LEAVING = "busy", "leaving"
_BEAT_SECONDS = 0.5
_START_UP = timedelta(minutes=5)
_FRAME_BYTES = 128
_LENGTH_BYTES = 8


class RankError(Exception):
    """The ranks cannot go on together. The message says why, in one line."""


class _Ballot(NamedTuple):
    name: str
    value: Any
    patience: float
    result: Future[list[Any]]


class Group:
    """A `Collective` whose values may be anything that JSON can carry. `join` makes one."""

    def __init__(self, device: torch.device, timeout: float, patience: float) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self.device = device
        """For this rank's model."""
        self._timeout = timeout
        self._patience = patience
        self._peers = dist.new_group(timeout=timedelta(seconds=timeout))
        self._ballots: SimpleQueue[_Ballot | None] = SimpleQueue()
        self._leaving = False
        self._thread = Thread(target=self._attend, name="stepcheck-group", daemon=True)
        self._thread.start()

    def all_gather(self, name: str, value: T, *, patience: float | None = None) -> list[T]:
        """Wait until every rank has called with this name, and return their values by rank."""
        if self._leaving:
            raise RankError(f"rank {self.rank} has left its group")
        ballot = _Ballot(name, value, patience or self._patience, Future())
        self._ballots.put(ballot)
        return ballot.result.result()

    def _leave(self) -> None:
        self._leaving = True
        self._ballots.put(None)
        self._thread.join()

    def _attend(self) -> None:
        """Take part in every round. After a failure, answer each ballot with it."""
        ballot = None
        try:
            while True:
                ballot = None
                with suppress(Empty):
                    ballot = self._ballots.get(timeout=_BEAT_SECONDS)
                if ballot:
                    ballot.result.set_result(self._decide(ballot))
                else:
                    self._round(_BUSY)
        except Exception as error:
            if ballot:
                ballot.result.set_exception(error)
            while not self._leaving and (ballot := self._ballots.get()):
                ballot.result.set_exception(error)

    def _decide(self, ballot: _Ballot) -> list[Any]:
        """Hand in the ballot, round after round, until every rank has one."""
        deadline = time.monotonic() + ballot.patience
        while _BUSY in (answers := self._round([ballot.name, ballot.value])):
            if time.monotonic() > deadline:
                with suppress(RankError):
                    self._round(_LEAVING)
                raise RankError(
                    f"rank {answers.index(_BUSY)} is alive but stuck: rank {self.rank} has waited "
                    f"{ballot.patience:g} s for it in {ballot.name!r}"
                )
        if any(name != ballot.name for name, _ in answers):
            places = (f"rank {rank} is in {name!r}" for rank, (name, _) in enumerate(answers))
            raise RankError(f"the ranks entered different collectives: {', '.join(places)}")
        return [value for _, value in answers]

    def _round(self, answer: object) -> list[Any]:
        """Swap answers. All ranks see the same ones, so all stop in the same round."""
        message = json.dumps(_LEAVING if self._leaving else answer).encode()
        answers = [json.loads(each) for each in self._swap(message)]
        if _LEAVING in answers:
            raise RankError(f"rank {answers.index(_LEAVING)} left before rank {self.rank} was done")
        return answers

    def _swap(self, message: bytes) -> list[bytes]:
        """Unequal tensors would abort a rank. So send a fixed frame, then the rest if need be."""
        packet = len(message).to_bytes(_LENGTH_BYTES) + message
        packets = self._gather_bytes(packet, _FRAME_BYTES)
        ends = [_LENGTH_BYTES + int.from_bytes(each[:_LENGTH_BYTES]) for each in packets]
        if max(ends) > _FRAME_BYTES:
            packets = self._gather_bytes(packet, max(ends))
        return [each[_LENGTH_BYTES:end] for each, end in zip(packets, ends, strict=True)]

    def _gather_bytes(self, packet: bytes, size: int) -> list[bytes]:
        mine = torch.frombuffer(bytearray(packet[:size].ljust(size)), dtype=torch.uint8)
        gathered = torch.empty(self.size, size, dtype=torch.uint8)
        try:
            work = dist.all_gather(list(gathered), mine, self._peers, async_op=True)
            work.wait(timedelta(seconds=self._timeout))
        except RuntimeError as error:
            raise RankError(
                f"rank {self.rank} lost contact with another rank, "
                f"which has died or was silent for {self._timeout:g} s"
            ) from error
        return [row.tobytes() for row in gathered.numpy()]


@contextmanager
def join(
    device: str | torch.device | None = None,
    *,
    timeout: float = 10,
    patience: float = 600,
    init_method: str = "env://",
) -> Iterator[Group]:
    """Meet the other ranks, as RANK and WORLD_SIZE describe them. torchrun sets both.

    A rank that is silent for `timeout` seconds is dead. One that is busy while another waits
    `patience` seconds for its vote is stuck. Either is a `RankError` on the others.
    """
    own = _own_device(device)
    _prefer_loopback()
    try:
        dist.init_process_group(
            "gloo",
            init_method,
            _START_UP,
            rank=int(os.environ["RANK"]),
            world_size=int(os.environ["WORLD_SIZE"]),
        )
        group = Group(own, timeout, patience)
    except KeyError as error:
        raise RankError(f"{error} is not set: start the ranks with torchrun") from error
    except (RuntimeError, ValueError) as error:
        raise RankError(f"the ranks could not meet: {str(error).splitlines()[0]}") from error
    try:
        yield group
    finally:
        group._leave()
        dist.destroy_process_group()


def _prefer_loopback() -> None:
    """Gloo listens at the host name's address. Ranks that share a machine need no such door."""
    if os.environ.get("LOCAL_WORLD_SIZE", "unknown") == os.environ.get("WORLD_SIZE"):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def _own_device(device: str | torch.device | None) -> torch.device:
    """A rank sizes its pool by the free memory of its GPU, so it cannot share one."""
    own = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    if own.type != "cuda":
        return own
    index = int(os.environ.get("LOCAL_RANK", 0)) if own.index is None else own.index
    if index >= torch.cuda.device_count():
        raise RankError(f"each rank needs a GPU of its own, and there is no cuda:{index}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
