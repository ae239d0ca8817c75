"""Padding, buffers and the choice of graph. Without a GPU, a capture is simulated."""

from itertools import product

import numpy as np
import pytest
import torch
from attrs import evolve

from stepcheck_kernels import dispatch
from stepcheck_kernels.tiling import Card, Heads
from stepcheck_reference import Scheduler
from stepcheck_reference.torch import Sampling, TorchExecutor, graphs
from stepcheck_reference.torch.board import Board
from stepcheck_reference.torch.inputs import View
from stepcheck_reference.torch.rows import Rows
from stepcheck_reference.torch.tables import Tables
from stepcheck_spec.records import Request, Row
from tests import unusual
from tests.reference.torch.support import (
    TIGHT,
    record_captures,
    serve,
    serve_and_check,
    small_model,
    workload,
)

CPU = torch.device("cpu")


@pytest.fixture
def captures(monkeypatch):
    return record_captures(monkeypatch)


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
    monkeypatch.setattr(Card, "of", lambda device: Card(1, 2**17))  # Spare programs are slow here.
    requests = [Request(str(length), range(length), max_tokens=2) for length in (1, 2, 3)]
    assert serve_and_check(evolve(TIGHT, overlap=1), requests=requests).saw("stand-ins")
    assert len(captures) == 2


@pytest.mark.parametrize("drafts", [0, 9])
def test_after_a_warm_up_nothing_is_captured(captures, drafts):
    config = evolve(TIGHT, max_batch_tokens=40, draft_tokens=drafts)
    executor = TorchExecutor(small_model(torch.float16), config)
    executor.warm_up()
    before = len(captures)
    serve(Scheduler(config, executor), workload())
    assert len(captures) == before > 0


@pytest.mark.parametrize("heads", [(32, 8, 128), (40, 1, 64), (8, 8, 64)])
def test_every_batch_fits_a_graph_that_a_warm_up_captures(captures, heads):
    config = evolve(TIGHT, max_batch_tokens=1500, max_batch_requests=40, draft_tokens=3)
    heads, board = Heads(*heads, torch.bfloat16), Board(config, CPU)
    chooser, views = graphs.Graphs(config, heads, CPU), (View(Tables(1, 1, 4, list, CPU), None),)
    captured = set(chooser.all_shapes(views))
    assert len(captured) < 45
    for count, first, others in product([1, 2, 3, 17, 40], [1, 2, 4, 5, 70, 999], [1, 3, 4]):
        lengths = [first] + [others] * (count - 1)
        rows = Rows.read([Row("a", 9000, [1] * length) for length in lengths], 2, board)
        shape, slots = (
            chooser.shape(sum(lengths), count, max(lengths), views),
            np.arange(sum(lengths)),
        )
        packed = torch.from_numpy(shape.pack(rows, list(range(count)), [slots]))
        tokens, positions, [(write_slots, batch)] = shape.unpack(packed)

        assert shape in captured
        assert len(slots) <= shape.tokens < 2 * len(slots)
        assert write_slots.tolist() == [*slots, *[-1] * (shape.tokens - len(slots))]
        assert batch.query_starts[-1] == shape.tokens
        assert batch.query_starts.diff()[:count].tolist() == lengths
        assert not batch.context_lengths[count:].any()
        if max(lengths) <= 4 and heads.group <= 4:
            assert shape.tiling.lanes == 16
        work = batch.work(heads)
        for part in tokens, positions, write_slots, work.items, work.arrivals:
            assert part.storage_offset() * part.itemsize % 16 == 0


def test_launches_do_not_depend_on_the_rows_and_a_layer_takes_nine():
    pytest.importorskip("triton")
    from benchmarks.launches import GEMMA, LLAMA, layer_launches, step_launches

    assert layer_launches(LLAMA) == layer_launches(GEMMA) == 9
    penalized = evolve(LLAMA, repetition_penalty=1.1, suppressed_tokens=(3,))
    few, many = (step_launches(penalized, rows, Sampling(0.8, top_p=0.9)) for rows in (2, 50))
    assert few == many
    assert few["_sample"] == 1
