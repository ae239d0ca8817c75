"""A whole continuous-batching engine, with its adapter. Copy it to start your own.

Check it with `pytest conformance --engine=examples/minimal_engine.py:MinimalEngine`.
"""

from dataclasses import dataclass, field
from math import ceil

from stepcheck import Batch, Config, Engine, Executor, Output, Profile, Request, Row, Step


@dataclass
class Sequence:
    """A request in the engine. Its blocks hold the KV of its first `computed` tokens."""

    request: Request
    tokens: list[int]
    computed: int = 0
    blocks: list[int] = field(default_factory=list)


class MinimalEngine(Engine):
    """First come, first served, over a paged cache. The youngest request is preempted first."""

    profile = Profile(features={"abort", "stop_token", "chunked_prefill", "oversize"})

    def __init__(self, config: Config, executor: Executor) -> None:
        super().__init__(config, executor)
        self.sequences: dict[str, Sequence] = {}  # oldest first
        self.free = list(range(config.num_blocks))
        self.outputs: list[Output] = []

    def submit(self, request: Request) -> None:
        if len(request.prompt) + request.max_tokens > self.largest_request(self.config):
            self.outputs.append(Output(request.id, finish="rejected"))
        else:
            self.sequences[request.id] = Sequence(request, list(request.prompt))

    def abort(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            self.release(sequence)

    def step(self) -> Step:
        rows, excluded = self.schedule()
        if rows:
            results = self.executor.run(Batch(rows))  # where an engine calls its GPU
            for row, sampled in zip(rows, results, strict=True):
                self.advance(row, sampled.tokens[0])
        outputs, self.outputs = self.outputs, []
        return Step(outputs, free_blocks=[len(self.free)], excluded=excluded)

    def schedule(self) -> tuple[list[Row], dict[str, str]]:
        """Fill a batch in order of arrival, and say why each of the others is left out."""
        rows: list[Row] = []
        excluded: dict[str, str] = {}
        budget = self.config.max_batch_tokens
        for request_id, sequence in self.sequences.items():
            tokens = sequence.tokens[sequence.computed :]
            if self.config.chunked_prefill:
                tokens = tokens[:budget]
            if excluded:
                excluded[request_id] = "queued"
            elif len(rows) == self.config.max_batch_requests:
                excluded[request_id] = "request-limit"
            elif not 0 < len(tokens) <= budget:
                excluded[request_id] = "token-budget"
            elif not self.reserve(sequence, sequence.computed + len(tokens)):
                excluded[request_id] = "cache-capacity"
            else:
                rows.append(Row(request_id, sequence.computed, tokens, sequence.blocks))
                budget -= len(tokens)
        return rows, excluded

    def reserve(self, sequence: Sequence, length: int) -> bool:
        """Grow a block table to `length` positions, preempting younger requests if need be."""
        needed = ceil(length / self.config.block_size) - len(sequence.blocks)
        youngest_first = reversed(self.sequences.values())
        while len(self.free) < needed:
            victim = next(youngest_first)
            if victim is sequence:
                return False
            self.release(victim)
        sequence.blocks += [self.free.pop() for _ in range(needed)]
        return True

    def release(self, sequence: Sequence) -> None:
        """Take back the blocks. The tokens stay, so that a preempted request can recompute."""
        self.free += sequence.blocks
        sequence.blocks, sequence.computed = [], 0

    def advance(self, row: Row, token: int) -> None:
        """Apply the model's answer to one row."""
        sequence = self.sequences[row.request_id]
        sequence.computed += len(row.tokens)
        if sequence.computed < len(sequence.tokens):
            return  # a partial prefill: the next token is known already
        sequence.tokens.append(token)
        request, finish = sequence.request, None
        if token == request.stop_token:
            finish = "stop"
        elif len(sequence.tokens) == len(request.prompt) + request.max_tokens:
            finish = "length"
        self.outputs.append(Output(request.id, [token], finish))
        if finish:
            self.release(self.sequences.pop(request.id))
