"""A static batcher: right in every token, but a newcomer waits for the whole batch to end.

`pytest conformance --engine=examples/static_batcher.py:StaticBatcher` fails one rule,
`continuous-admission`.
"""

from collections import deque
from dataclasses import dataclass
from math import ceil

from stepcheck import Batch, Config, Engine, Executor, Output, Request, Row, Step


@dataclass
class Seat:
    """A member of the batch, with blocks for its whole life."""

    request: Request
    tokens: list[int]
    blocks: range
    computed: int = 0


class StaticBatcher(Engine):
    """Forms a batch, runs it until its last request ends, and only then forms the next."""

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self.waiting: deque[Request] = deque()
        self.batch: list[Seat] = []

    def submit(self, request: Request) -> None:
        self.waiting.append(request)

    def step(self) -> Step:
        if not self.batch:  # the flaw: a continuous batcher admits in every step
            self.form_batch()
        if not self.batch:
            return Step()
        rows = [
            Row(seat.request.id, seat.computed, seat.tokens[seat.computed :], seat.blocks)
            for seat in self.batch
        ]
        outputs = []
        for seat, sampled in zip(self.batch, self.executor.run(Batch(rows)), strict=True):
            seat.computed = len(seat.tokens)
            seat.tokens += sampled.tokens
            done = len(seat.tokens) == len(seat.request.prompt) + seat.request.max_tokens
            outputs.append(Output(seat.request.id, sampled.tokens, "length" if done else None))
        self.batch = [seat for seat, out in zip(self.batch, outputs, strict=True) if not out.finish]
        return Step(outputs)

    def form_batch(self) -> None:
        """Seat requests in order of arrival, while the budget and the pool last."""
        budget, first = self.config.max_batch_tokens, 0
        while self.waiting and len(self.batch) < self.config.max_batch_requests:
            request = self.waiting[0]
            end = first + ceil((len(request.prompt) + request.max_tokens) / self.config.block_size)
            if len(request.prompt) > budget or end > self.config.num_blocks:
                return
            self.batch.append(Seat(self.waiting.popleft(), list(request.prompt), range(first, end)))
            budget, first = budget - len(request.prompt), end
