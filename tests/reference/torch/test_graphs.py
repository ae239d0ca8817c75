"""Padding, buffers and the choice of graph. Without a GPU, a capture is simulated."""

from itertools import product

import numpy as np
import pytest
import torch
from attrs import evolve

from stepcheck_kernels import dispatch
from stepcheck_reference.torch import graphs
from stepcheck_reference.torch.inputs import Inputs, Shape
from stepcheck_reference.torch.memory import Addresses
from stepcheck_spec.records import Request
from tests import unusual
from tests.reference.torch.support import TIGHT, serve_and_check, workload


def simulate(work):
    """As with a graph, a replay takes no arguments, and always answers in the same tensor."""
    output = work()
    return lambda: output.copy_(work())


@pytest.fixture
def captures(monkeypatch):
    captured, real = [], graphs.graph_capture

    def graph_capture(device):
        capture = real(device) or simulate
        return lambda work: captured.append(work) or capture(work)

    monkeypatch.setattr(graphs, "graph_capture", graph_capture)
    return captured


@pytest.mark.parametrize(("drafts", "event"), [(0, "stand-ins"), (2, "accepted drafts")])
def test_few_graphs_serve_a_whole_run(captures, drafts, event):
    executor = serve_and_check(evolve(TIGHT, overlap=2, draft_tokens=drafts))
    assert executor.saw("preemption", event)
    assert 3 <= len(captures) <= 10 < executor.seen["batches"] / 4


@pytest.mark.parametrize("engine", [unusual.Swaps, unusual.SparseSlots])
def test_graphs_follow_a_cache_that_grows(captures, engine):
    serve_and_check(engine.fit(evolve(TIGHT, ranks=2)), engine, workload(12, ranks=2))
    assert captures


def test_a_large_batch_runs_without_a_graph(captures, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_TOKENS", 4)
    serve_and_check(TIGHT, requests=[Request("a", range(9), max_tokens=1)])
    assert not captures


@pytest.mark.skipif(torch.cuda.is_available(), reason="the other tests run the kernels themselves")
def test_the_triton_kernels_take_padded_batches(captures, monkeypatch):
    pytest.importorskip("triton")
    from stepcheck_kernels import gpu
    from tests.kernels.interpreter import interpret

    interpret(monkeypatch)
    monkeypatch.setattr(dispatch, "_backend", lambda tensor: gpu)
    monkeypatch.setattr(graphs, "MIN_CONTEXT", 16)
    requests = [Request(str(length), range(length), max_tokens=2) for length in (1, 2, 3)]
    assert serve_and_check(evolve(TIGHT, overlap=1), requests=requests).saw("stand-ins")
    assert len(captures) == 2


def test_every_batch_fits_its_graph():
    config = evolve(TIGHT, max_batch_requests=40, draft_tokens=3)
    for rows, first, others in product([1, 2, 3, 17, 40, 41], [1, 2, 4, 5, 70, 999], [1, 3, 4]):
        lengths = np.array([first] + [others] * (rows - 1))
        tokens = np.arange(1, lengths.sum() + 1)
        addresses = Addresses(np.ones((rows, 300), np.int32), 4, write_slots=tokens)
        inputs = Inputs(tokens, tokens, lengths, lengths + 7, addresses)
        shape = graphs.padded(Shape.of(inputs), config)
        *flat, batch = shape.unpack(torch.from_numpy(shape.pack(inputs)))

        assert len(tokens) <= shape.tokens < 2 * len(tokens)
        assert flat[2].tolist() == [*tokens, *[-1] * (shape.tokens - len(tokens))]
        assert batch.query_starts[-1] == shape.tokens
        assert batch.query_starts.diff()[:rows].tolist() == lengths.tolist()
        assert 0 <= batch.query_starts.diff().min() <= batch.query_starts.diff().max()
        assert batch.query_starts.diff().max() <= batch.max_query_length
        assert not batch.context_lengths[rows:].any()
        assert (batch.max_query_length <= 4) == (lengths.max() <= 4)
        for part in *flat, batch.query_starts, batch.context_lengths, batch.block_tables:
            assert part.storage_offset() * part.itemsize % 16 == 0
