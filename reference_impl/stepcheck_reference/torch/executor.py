"""The contract's `Executor`, with a real model behind it."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from stepcheck_kernels import paged_attention, write_kv
from stepcheck_reference.torch.device import selected, send
from stepcheck_reference.torch.graphs import Graphs
from stepcheck_reference.torch.inputs import Inputs, Shape
from stepcheck_reference.torch.memory import Memory
from stepcheck_reference.torch.model import Llama
from stepcheck_reference.torch.results import Board, Results
from stepcheck_reference.torch.sampling import Sampling, sample
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Row, Sampled

OnLogits: TypeAlias = Callable[[Row, Tensor], object]
"""Gets a row, and the logits of its last `1 + num_drafts` positions."""

GREEDY = Sampling()


class TorchExecutor(Executor):
    """Runs the batches of any scheduler that shows its addresses. It keeps nothing per request."""

    def __init__(
        self,
        model: Llama,
        config: Config,
        sampling: Sampling = GREEDY,
        *,
        on_logits: OnLogits | None = None,
    ) -> None:
        self.model, self.config, self.sampling = model, config, sampling
        self._on_logits = on_logits
        self._board = Board(config, model.device)
        self._memories: dict[int, Memory] = {}
        self._graphs: dict[int, tuple[Tensor, Graphs]] = {}

    @torch.inference_mode()
    def run(self, batch: Batch) -> Sequence[Sampled]:
        with selected(self.model.device):
            if batch.rank not in self._memories:
                self._memories[batch.rank] = Memory(self.model, self.config)
            memory = self._memories[batch.rank]
            memory.copy(batch.copies)
            # A dense model's layers have no collectives, so a placeholder has nothing to run.
            return self._launch(batch, memory) if batch.rows else ()

    def newest_token(self, results: Sequence[Sampled], row: int) -> int:
        # With drafts, only the host knows which token is the newest, and it needs it for lookups.
        if isinstance(results, Results) and not self.config.draft_tokens:
            stand_in = ~(results.first + row)
            if self._board.holds(stand_in):
                return stand_in
        return super().newest_token(results, row)

    def _launch(self, batch: Batch, memory: Memory) -> Results:
        inputs = self._inputs(batch, memory)
        hidden = self._graphs_over(memory.kv, batch.rank).run(inputs)
        counts = [1 + row.num_drafts for row in batch.rows]
        wanted = _ranges(inputs.query_lengths.cumsum() - counts, np.array(counts))
        logits = self.model.logits(hidden.index_select(0, send(wanted, hidden.device)))
        tokens = sample(logits, self.sampling, _places(batch))
        contexts = _contexts(batch, inputs, memory) if self.config.draft_tokens else []
        if self._on_logits:
            for row, own in zip(batch.rows, torch.split(logits, counts), strict=True):
                self._on_logits(row, own)
        first = self._board.post(tokens)
        return Results(batch.rows, tokens, first, contexts, self.config.draft_tokens)

    def _inputs(self, batch: Batch, memory: Memory) -> Inputs:
        tokens = np.array([token for row in batch.rows for token in self._tokens(row)])
        starts = np.array([row.start for row in batch.rows])
        lengths = np.array([len(row.tokens) for row in batch.rows])
        owners, positions = np.arange(len(lengths)).repeat(lengths), _ranges(starts, lengths)
        addresses = memory.translate(batch, owners, positions)
        return Inputs(tokens, positions, lengths, starts + lengths, addresses)

    def _tokens(self, row: Row) -> Iterator[int]:
        """Check a row here, since a bad index on CUDA ends the process without a word on why."""
        own, vocab_size = len(row.tokens) - row.num_drafts, self.model.config.vocab_size
        if row.start < 0 or not 0 < own <= len(row.tokens):
            raise ValueError(
                f"the row of request {row.request_id!r} starts at {row.start}, "
                f"with {len(row.tokens)} tokens of which {row.num_drafts} are drafts"
            )
        for at, token in enumerate(row.tokens):
            if 0 <= token < vocab_size:
                yield token
            elif at >= own:
                yield 0  # No sampled token equals this draft, so what follows it is never used.
            elif self._board.holds(token):
                yield self._board.shorten(token)
            else:
                raise ValueError(
                    f"request {row.request_id!r} has the token {token}, "
                    f"but the model's vocabulary is 0 to {vocab_size - 1}"
                )

    def _graphs_over(self, kv: Tensor, rank: int) -> Graphs:
        """Graphs hold the cache's address, so they go when it has grown."""
        if rank not in self._graphs or self._graphs[rank][0] is not kv:
            forward = partial(_forward, self.model, self._board, [tuple(layer) for layer in kv])
            self._graphs[rank] = kv, Graphs(forward, self.config, kv.device)
        return self._graphs[rank][1]


def _forward(
    model: Llama, board: Board, caches: Sequence[Sequence[Tensor]], shape: Shape, packed: Tensor
) -> Tensor:
    tokens, positions, slots, rows = shape.unpack(packed)

    def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        key_cache, value_cache = caches[layer]
        write_kv(key_cache, value_cache, keys, values, slots)
        return paged_attention(queries, key_cache, value_cache, rows)

    return model.hidden_states(board.resolve(tokens), positions, attend)


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each pair, end to end."""
    shifts = starts + lengths - lengths.cumsum()
    ranges: np.ndarray = shifts.repeat(lengths) + np.arange(lengths.sum())
    return ranges


def _places(batch: Batch) -> Iterator[tuple[str, int]]:
    """The request and position of each token to be sampled."""
    for row in batch.rows:
        end = row.start + len(row.tokens)
        for position in range(end - row.num_drafts, end + 1):
            yield row.request_id, position


def _contexts(batch: Batch, inputs: Inputs, memory: Memory) -> list[np.ndarray]:
    """Each row's tokens from position 0, drafts aside. Later batches may overwrite the slots."""
    memory.tokens[inputs.addresses.write_slots] = inputs.tokens
    ends = (row.start + len(row.tokens) - row.num_drafts for row in batch.rows)
    return [
        memory.tokens[inputs.addresses.slots(at, np.arange(end))] for at, end in enumerate(ends)
    ]
