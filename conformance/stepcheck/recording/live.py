"""Records the reference scheduler while it serves a real model."""

import json
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from stepcheck.recording.writing import Encoder
from stepcheck_adapters.stdio.wire import Message, encode
from stepcheck_reference import Collective, Scheduler
from stepcheck_spec.engine import Executor
from stepcheck_spec.events import Aborted, Entered, Event, Ran, Stepped, Submitted
from stepcheck_spec.records import Batch, Request, Sampled, Step


class Gather(Protocol):
    def all_gather(self, name: str, value: Any) -> Sequence[Any]: ...


class RecordedScheduler(Scheduler):
    """After each step the ranks pool their events, and the one that has `write` writes them."""

    def __init__(self, plain: Scheduler, write: Callable[[bytes], None] | None) -> None:
        self._tap = _Tap(plain.executor, plain.group, plain.rank)
        self._peers: Gather = plain.group
        self._write = write
        super().__init__(
            plain.config,
            self._tap,
            policy=plain.policy,
            order=plain.order,
            rank=plain.rank,
            group=self._tap,
        )

    def submit(self, request: Request) -> None:
        self._tap.note(Submitted(request))
        super().submit(request)

    def abort(self, request_id: str) -> None:
        self._tap.note(Aborted(request_id))
        super().abort(request_id)

    def step(self) -> Step:
        step = super().step()
        self._tap.note(Stepped(step))
        own, self._tap.lines = self._tap.lines, []
        ranks = self._peers.all_gather("recording", own)
        if self._write:
            self._write("".join(line for lines in ranks for line in lines[:-1]).encode())
            self._write(encode(_merge([json.loads(lines[-1]) for lines in ranks])))
        return step


class _Tap(Executor):
    """It waits for each batch's results, so that rows carry real tokens and no stand-ins."""

    def __init__(self, executor: Executor, group: Collective, rank: int) -> None:
        self.lines: list[str] = []
        self._executor, self._group, self._rank = executor, group, rank
        self._encoder = Encoder()

    def note(self, event: Event) -> None:
        self.lines.append(self._encoder.line(event).decode())

    def run(self, batch: Batch) -> Sequence[Sampled]:
        results = tuple(self._executor.run(batch))
        self.note(Ran(batch, results))
        return results

    def all_gather(self, name: str, value: int) -> Sequence[int]:
        self.note(Entered(self._rank, name))
        return self._group.all_gather(name, value)


def _merge(steps: list[Message]) -> Message:
    lists = "outputs", "free_blocks", "excluded_as_before_except"
    merged = {key: [each for step in steps for each in step.get(key, ())] for key in lists}
    excluded = {id: why for step in steps for id, why in step.get("excluded", {}).items()}
    if pools := [*zip(*(step.get("own_free_blocks", ()) for step in steps), strict=True)]:
        merged["own_free_blocks"] = [[free for rank in pool for free in rank] for pool in pools]
    return {"event": "stepped", **merged, "excluded": excluded}
