"""Whatever a scheduler does, each request gets the logits of one plain pass over its tokens."""

import pytest
import torch
from attrs import evolve

from stepcheck_reference import Scheduler
from stepcheck_reference.torch import ModelError, Sampling, TorchExecutor, random_model
from stepcheck_reference.torch.device import Download
from stepcheck_reference.torch.errors import FitError
from stepcheck_reference.torch.pool import Pool
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Batch, Row
from tests import unusual
from tests.reference.torch.support import (
    TIGHT,
    Watched,
    check_against_dense,
    serve,
    serve_and_check,
    small_model,
    workload,
)


@pytest.mark.parametrize("overlap", [0, 1, 3])
@pytest.mark.parametrize("drafts", [0, 3])
def test_the_reference_under_pressure(overlap, drafts):
    executor = serve_and_check(evolve(TIGHT, overlap=overlap, draft_tokens=drafts))
    assert executor.saw("preemption", "chunking", "sharing"), executor.seen
    assert executor.saw("accepted drafts", "rejected drafts") == bool(drafts)
    assert executor.saw("overlap") == bool(overlap)
    assert executor.saw("stand-ins") == bool(overlap and not drafts)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.15), (torch.float16, 0.02)])
def test_half_precision(dtype, tolerance):
    config, requests = evolve(TIGHT, overlap=1), workload()
    executor = Watched(small_model(dtype), config)
    answers = serve(Scheduler(config, executor), requests)
    check_against_dense(executor, requests, answers, tolerance)


@pytest.mark.parametrize(
    ("engine", "event"),
    [
        (unusual.SparseSlots, "sharing"),
        (unusual.SparseWriteSlots, "sharing"),
        (unusual.BlocksWithWriteSlots, "sharing"),
        (unusual.HugeBlockIds, "sharing"),
        (unusual.NumpyScalars, "sharing"),
        (unusual.CopyOnWrite, "copies"),
        (unusual.Swaps, "copies"),
        (unusual.Defragments, "copies"),
        (unusual.WildDrafts, "rejected drafts"),
    ],
)
def test_other_engines_on_two_ranks(engine, event):
    config = engine.fit(evolve(TIGHT, draft_tokens=2, ranks=2))
    assert serve_and_check(config, engine, workload(12, ranks=2)).saw(event)


def last_logits(*batches):
    executor = Watched(small_model(), TIGHT)
    for batch in batches:
        executor.run(batch)
    return executor.logits[-1][1][-1]


def is_dense(logits, tokens):
    return torch.allclose(logits, small_model().dense_logits(tokens)[-1], atol=1e-4)


def test_a_batch_may_mix_blocks_and_slots_and_read_what_it_writes():
    writer = Row("a", 0, [1, 2, 3, 4, 5], blocks=[7, 3])
    reader = Row("b", 5, [6], slots=[28, 29, 30, 31, 12, 900])
    assert is_dense(last_logits(Batch([writer, reader])), [1, 2, 3, 4, 5, 6])


def test_write_slots_win_over_the_table():
    plain = Batch([Row("a", 0, [1, 2], blocks=[0])])
    elsewhere = Batch([Row("b", 0, [1, 2], blocks=[0], write_slots=[4, 5])])
    read = Batch([Row("b", 2, [3], blocks=[1])])
    assert is_dense(last_logits(plain, elsewhere, read), [1, 2, 3])
    assert not is_dense(last_logits(plain, read), [1, 2, 3])


def test_copies_run_in_order_without_rows_and_past_the_pool():
    fill = Batch([Row("a", 0, [1, 2, 3], blocks=[0])])
    chain = Batch([], copies=[(block, block + 1) for block in range(3 * TIGHT.num_blocks)])
    read = Batch([Row("a", 3, [4], blocks=[3 * TIGHT.num_blocks])])
    assert is_dense(last_logits(fill, chain, read), [1, 2, 3, 4])


def test_a_wrong_token_far_back_shows_in_the_logits_of_the_default_model():
    model, tokens = random_model(), list(range(2, 202))
    right, wrong = (model.dense_logits([first, *tokens])[-1] for first in (7, 8))
    assert (right - wrong).abs().max() > 1e-2


def test_a_stand_in_continues_without_a_read(monkeypatch):
    executor = Watched(small_model(), evolve(TIGHT, overlap=1))
    tokens, results = [1, 2], [executor.run(Batch([Row("a", 0, [1, 2], blocks=range(12))]))]
    with monkeypatch.context() as patch:
        patch.setattr(Download, "wait", lambda self: pytest.fail("the host waited"))
        for start in range(2, 40):
            stand_in = executor.newest_token(results[-1], 0)
            results.append(executor.run(Batch([Row("a", start, [stand_in], blocks=range(12))])))
    tokens += [result[0].tokens[0] for result in results]
    assert tokens[2:] == small_model().dense_logits(tokens)[1:-1].argmax(1).tolist()
    assert executor.newest_token(results[0], 0) == tokens[2]  # It has long left the device.


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_torch_sees_no_wait_once_the_graphs_are_captured():
    config = evolve(TIGHT, overlap=1)
    executor = TorchExecutor(small_model(), config)
    results = executor.run(Batch([Row("a", 0, [1], blocks=[0])]))
    torch.cuda.set_sync_debug_mode("error")
    try:
        executor.run(Batch([Row("a", 1, [executor.newest_token(results, 0)], blocks=[0])]))
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("row", "error", "message"),
    [
        (Row("a", 0, [1]), AdapterError, "shows its addresses"),
        (Row("a", 4, [1], blocks=[0]), ValueError, "1 blocks of 2"),
        (Row("a", 4, [1], slots=[0]), ValueError, "1 slots of 5"),
        (Row("a", 0, [1, 2], blocks=[0], write_slots=[0]), ValueError, "1 write slots of 2"),
        (Row("a", 0, [12], blocks=[0]), ValueError, "token 12, but"),
        (Row("a", 0, [-1], blocks=[0]), ValueError, "token -1, but"),
        (Row("a", 0, [1], blocks=[0], num_drafts=1), ValueError, "of which 1 are drafts"),
        (Row("a", -1, [1], blocks=[0]), ValueError, "starts at -1"),
    ],
)
def test_a_row_that_cannot_run_never_reaches_the_device(row, error, message):
    executor = TorchExecutor(small_model(), TIGHT)
    executor.run(Batch([Row("b", 0, [1], blocks=[0])]))
    with pytest.raises(error, match=message):
        executor.run(Batch([row]))


def test_a_step_translates_only_the_blocks_that_are_new(monkeypatch):
    named, blocks = [], Pool.blocks
    monkeypatch.setattr(
        Pool, "blocks", lambda pool, ids, size: named.extend(ids) or blocks(pool, ids, size)
    )
    executor = TorchExecutor(small_model(), TIGHT)
    executor.run(Batch([Row("a", 0, [1] * 9, blocks=[0, 1, 2])]))
    for start in range(9, 40):
        executor.run(Batch([Row("a", start, [1], blocks=range(start // 4 + 1))]))
    assert named == list(range(10))


def test_a_table_may_change_anywhere_and_an_id_may_pass_to_another_request():
    fill = Batch([Row("a", 0, range(9), blocks=[0, 1, 2]), Row("b", 0, [7] * 5, blocks=[3, 4])])
    moved = Batch([Row("a", 9, [9], blocks=[0, 5, 2])], copies=[(1, 5), (3, 1)])
    assert is_dense(last_logits(fill, moved), range(10))
    assert is_dense(last_logits(fill, Batch([Row("a", 5, [1], blocks=[3, 4])])), [7] * 5 + [1])


def test_a_batch_may_pass_the_limits_and_hold_a_request_twice():
    others = [Row("a", 0, [5], blocks=[100 + number]) for number in range(9)]
    tokens = [position % 12 for position in range(70)]
    assert is_dense(
        last_logits(Batch([Row("a", 0, tokens, blocks=range(18)), *others][::-1])), tokens
    )


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1, top_p=0.5)])
def test_an_overflow_is_an_error_of_its_own_row(sampling):
    model = random_model(evolve(small_model().config, embedding_scale=1000), dtype=torch.float16)
    model._embeddings[3] = 100
    executor = TorchExecutor(model, evolve(TIGHT, overlap=1), sampling)
    results = executor.run(Batch([Row("a", 0, [1, 3], blocks=[0]), Row("b", 0, [1], blocks=[1])]))
    executor.run(Batch([Row("a", 2, [executor.newest_token(results, 0)], blocks=[0])]))
    assert 0 <= results[1].tokens[0] < 12
    with pytest.raises(ModelError, match=r"NaN or infinite logits .* position 2; in float16"):
        results[0]


def test_a_pool_that_cannot_be_allocated_is_named():
    executor = TorchExecutor(small_model(), evolve(TIGHT, num_blocks=10**13))
    with pytest.raises(FitError, match="a pool of 10,000,000,000,000 blocks of 4 takes"):
        executor.warm_up()
