"""The contract's `Executor`, with a real model behind it."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from stepcheck_kernels.arrays import send
from stepcheck_reference.torch.board import Board
from stepcheck_reference.torch.device import selected
from stepcheck_reference.torch.layout import lay_out
from stepcheck_reference.torch.model import Llama
from stepcheck_reference.torch.results import Results
from stepcheck_reference.torch.rows import Rows
from stepcheck_reference.torch.sampling import Sampling, choose, penalize
from stepcheck_reference.torch.worker import Worker
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Row, Sampled

OnLogits: TypeAlias = Callable[[Row, Tensor], object]
"""Gets a row, and the logits of its last `1 + num_drafts` positions."""

GREEDY = Sampling()


class TorchExecutor(Executor):
    """Runs the batches of any scheduler that shows its addresses. It need not hear of requests."""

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
        self._layouts = lay_out(model.config, config)
        self._board = Board(config, model.device)
        self._suppressed = send(np.array(model.config.suppressed_tokens, np.int64), model.device)
        self._workers: dict[int, Worker] = {}

    def successor(self, sampling: Sampling) -> "TorchExecutor":
        """An executor that goes on with this one's KV and graphs."""
        executor = TorchExecutor(self.model, self.config, sampling)
        executor._board, executor._workers = self._board, self._workers
        for worker in self._workers.values():
            worker.forget_requests()
        return executor

    @torch.inference_mode()
    def warm_up(self, rank: int = 0) -> None:
        """Allocate a rank's pool and capture all its graphs now, so that no batch has to."""
        with selected(self.model.device):
            self._worker(rank).capture_all()

    @torch.inference_mode()
    def run(self, batch: Batch) -> Sequence[Sampled]:
        with selected(self.model.device):
            worker = self._worker(batch.rank)
            if batch.copies:
                worker.copy(batch.copies)
            # A dense model's layers have no collectives, so a placeholder has nothing to run.
            return self._launch(batch.rows, worker) if batch.rows else ()

    def newest_token(self, results: Sequence[Sampled], row: int) -> int:
        # With drafts, only the host knows which token is the newest, and it needs it for lookups.
        if type(results) is Results and not self.config.draft_tokens:
            return self._board.stand_in(results.first + row) or results[row].tokens[-1]
        return super().newest_token(results, row)

    def _worker(self, rank: int) -> Worker:
        if rank not in self._workers:
            self._workers[rank] = Worker(self.model, self.config, self._layouts, self._board)
        return self._workers[rank]

    def _launch(self, records: Sequence[Row], worker: Worker) -> Results:
        model = self.model
        rows = Rows.read(records, model.config.vocab_size, self._board)
        launched = worker.launch(rows)
        wanted = rows.wanted()
        logits = model.logits(launched.hidden.index_select(0, send(wanted, model.device)))
        if self._on_logits:
            for row, own in zip(
                records, torch.split(logits, (rows.drafts + 1).tolist()), strict=True
            ):
                self._on_logits(row, own)

        owners, next_positions = rows.owners[wanted], rows.positions[wanted] + 1
        if (penalty := model.config.repetition_penalty) != 1:
            logits = penalize(logits, launched.contexts(owners, next_positions), penalty)
        if len(self._suppressed):
            logits = logits.index_fill(1, self._suppressed, -torch.inf)
        ids = (records[owner].request_id for owner in owners.tolist())
        tokens = choose(logits, self.sampling, zip(ids, next_positions.tolist(), strict=True))

        drafter = worker.drafter
        propose = drafter.note(rows, launched.lines, launched.contexts) if drafter else None
        return Results(records, tokens, self._board.post(tokens), propose)
