"""Serving requests, and telling what happened on the way."""

import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache

import torch
from attrs import evolve

from stepcheck_reference import Scheduler
from stepcheck_reference.torch import TorchExecutor, graphs, random_model
from stepcheck_reference.torch.loading import TINY
from stepcheck_spec.records import Config, Request

TIGHT = Config(
    max_batch_tokens=11,
    max_batch_requests=4,
    block_size=4,
    num_blocks=14,
    max_model_len=48,
    chunked_prefill=True,
    prefix_cache=True,
)


@cache
def small_model(dtype=torch.float32):
    """Its vocabulary is so small that drafts are often right."""
    return random_model(evolve(TINY, vocab_size=12), dtype=dtype)


def record_captures(monkeypatch):
    """A list that grows with each capture. Without a GPU, a capture is simulated."""
    captured, real = [], graphs.graph_capture

    def simulate(work):
        """As with a graph, a replay takes no arguments, and always answers in the same tensor."""
        output = work()
        return lambda: output.copy_(work())

    def graph_capture(device):
        capture = real(device) or simulate
        return lambda work: captured.append(work) or capture(work)

    monkeypatch.setattr(graphs, "graph_capture", graph_capture)
    return captured


def workload(count=8, ranks=1):
    draw = random.Random(0)
    shared = draw.choices(range(12), k=9)
    return [
        Request(
            f"r{number}",
            shared[: (9, 9, 6, 0)[number % 4]] + draw.choices(range(12), k=draw.randint(1, 14)),
            max_tokens=draw.randint(8, 20),
            rank=number % ranks,
        )
        for number in range(count)
    ]


def serve(engine, requests):
    """The tokens of each request."""
    answers, unfinished = {request.id: [] for request in requests}, len(requests)
    for request in requests:
        engine.submit(request)
    for _ in range(5000):
        for output in engine.step().outputs:
            answers[output.request_id] += output.tokens
            unfinished -= bool(output.finish)
        if not unfinished:
            return answers
    raise AssertionError(f"{unfinished} requests never ended")


class Watched(TorchExecutor):
    """Counts in `seen` what the batches did, and keeps every row's logits."""

    def __init__(self, model, config, *sampling):
        super().__init__(model, config, *sampling, on_logits=self._keep)
        self.seen, self.logits = Counter(), []
        self._ends = {}

    def _keep(self, row, logits):
        self.logits.append((row, logits))

    def run(self, batch):
        self.seen["batches"] += bool(batch.rows)
        self.seen["copies"] += len(batch.copies)
        for row in batch.rows:
            end, own = self._ends.get(row.request_id), len(row.tokens) - row.num_drafts
            self.seen["sharing"] += end is None and row.start > 0
            self.seen["preemption"] += end is not None and row.start < end
            self.seen["chunking"] += row.start == end and own > 1
            self.seen["released blocks"] += any(None in (t.blocks or ()) for t in row.caches)
            self.seen["stand-ins"] += row.tokens[0] < 0
            self._ends[row.request_id] = row.start + own
        return Watching(self, batch, super().run(batch))

    def newest_token(self, results, row):
        return super().newest_token(results.results, row)

    def saw(self, *events):
        return all(self.seen[event] for event in events)


class Watching(Sequence):
    """Results that tell their executor when they are read."""

    def __init__(self, executor, batch, results):
        self.executor, self.rows, self.results = executor, batch.rows, results
        self.batches_so_far = executor.seen["batches"]

    def __len__(self):
        return len(self.results)

    def __getitem__(self, index):
        sampled, seen = self.results[index], self.executor.seen
        seen["overlap"] += seen["batches"] > self.batches_so_far
        seen["accepted drafts"] += len(sampled.tokens) - 1
        seen["rejected drafts"] += self.rows[index].num_drafts - len(sampled.tokens) + 1
        return sampled


def check_against_dense(executor, requests, answers, tolerance=1e-4):
    """Every row's logits are those of one plain pass, up to its first wrong draft."""
    by_request = defaultdict(list)
    for row, logits in executor.logits:
        by_request[row.request_id].append((row, logits))
    for request in requests:
        tokens = [*request.prompt, *answers[request.id]]
        dense = executor.model.dense_logits(tokens)
        assert len(answers[request.id]) == request.max_tokens
        if dense.dtype == torch.float32:
            assert answers[request.id] == dense[len(request.prompt) - 1 : -1].argmax(1).tolist()
        assert by_request[request.id]
        for row, logits in by_request[request.id]:
            assert len(logits) == 1 + row.num_drafts
            for position, line in enumerate(logits, row.start + len(row.tokens) - len(logits)):
                if position >= len(tokens):
                    break
                drafted = position >= row.start + len(row.tokens) - row.num_drafts
                if drafted and row.tokens[position - row.start] != tokens[position]:
                    break
                torch.testing.assert_close(line, dense[position], atol=tolerance, rtol=0)


def serve_and_check(config, engine=Scheduler, requests=None):
    requests, executor = requests or workload(ranks=config.ranks), Watched(small_model(), config)
    check_against_dense(executor, requests, serve(engine(config, executor), requests))
    return executor
