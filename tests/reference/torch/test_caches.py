"""Several caches: rings, shared blocks, and the kinds that the executor cannot run."""

import pytest
import torch
from attrs import evolve

from stepcheck_reference.torch import ModelError, TorchExecutor, random_model
from stepcheck_spec.cache_records import Cache, State, Table
from stepcheck_spec.records import Batch, Row
from tests.reference.torch.support import TIGHT, Watched, small_model

SPAN = 4
WINDOW = Cache(kind="window", span=SPAN)
TOKENS = [position * 5 % 12 for position in range(20)]


def model_with(*windows, **changes):
    return random_model(evolve(small_model().config, windows=windows, **changes))


def is_dense(executor):
    row, logits = executor.logits[-1]
    dense = executor.model.dense_logits(TOKENS[: row.start + len(row.tokens)])
    return torch.allclose(logits[-1], dense[-1], atol=1e-4)


@pytest.mark.parametrize("reads_first", [True, False])
def test_a_ring_is_read_before_it_is_written(reads_first):
    executor, agrees = Watched(model_with(SPAN, SPAN), evolve(TIGHT, caches=[WINDOW])), []
    for start, end in (0, 7), (7, 8), (8, 11), (11, 19), (19, 20):
        ring = Table(slots=[position % SPAN for position in range(end)], reads_first=reads_first)
        executor.run(Batch([Row("a", start, TOKENS[start:end], caches=[ring])]))
        agrees.append(is_dense(executor))
    assert agrees == [reads_first] * 5


def test_a_ring_may_throw_away_what_will_not_be_read_again():
    executor = Watched(model_with(SPAN, SPAN), evolve(TIGHT, caches=[WINDOW]))
    first = Table(slots=[], write_slots=[None] * 4 + [0, 1, 2], reads_first=True)
    second = Table(slots=[None] * 4 + [0, 1, 2], write_slots=[3], reads_first=True)
    executor.run(Batch([Row("a", 0, TOKENS[:7], caches=[first])]))
    executor.run(Batch([Row("a", 7, TOKENS[7:8], caches=[second])]))
    assert is_dense(executor)


@pytest.mark.parametrize(("block", "spoils"), [(0, True), (5, False)])
def test_a_write_by_one_cache_spoils_anothers_block(block, spoils):
    def row(id, start, tokens, full, window):
        return Row(id, start, tokens, caches=[Table(blocks=[full]), Table(blocks=[window])])

    executor = Watched(model_with(None, SPAN), evolve(TIGHT, caches=[Cache(), WINDOW]))
    executor.run(Batch([row("a", 0, TOKENS[:2], 0, 1)]))
    executor.run(Batch([row("b", 0, [7, 7], 2, block)]))
    executor.run(Batch([row("a", 2, TOKENS[2:3], 0, 1)]))
    assert is_dense(executor) != spoils


def test_copies_reach_a_cache_with_its_own_pool():
    caches = [Cache(), evolve(WINDOW, num_blocks=2, block_size=3)]
    executor = Watched(model_with(None, SPAN), evolve(TIGHT, caches=caches))
    executor.run(Batch([Row("a", 0, TOKENS[:2], caches=[Table(blocks=[0]), Table(blocks=[20])])]))
    moved = Row("a", 2, TOKENS[2:3], caches=[Table(blocks=[1]), Table(blocks=[21])])
    executor.run(Batch([moved], copies=[(0, -1), (20, -2), (-1, 1), (-2, 21)]))
    assert is_dense(executor)


@pytest.mark.parametrize(
    ("caches", "message"),
    [
        ([WINDOW, Cache(kind="chunk", span=8)], "a chunk cache"),
        ([WINDOW, Cache(kind="state")], "a state cache"),
        ([Cache(lookahead=1)], "a lookahead cache"),
        ([evolve(WINDOW, span=3)], "layer 0 sees 4 positions"),
        ([WINDOW], "repetition_penalty needs a full cache"),
    ],
)
def test_what_cannot_run_is_refused_by_name(caches, message):
    with pytest.raises(ModelError, match=message):
        TorchExecutor(model_with(SPAN, SPAN, repetition_penalty=2), evolve(TIGHT, caches=caches))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([], "no table in cache 0"),
        ([State()], "no table"),
        ([Table(blocks=[None, 1])], "no address"),
    ],
)
def test_a_row_without_an_address_never_reaches_the_device(given, message):
    executor = TorchExecutor(model_with(SPAN, SPAN), evolve(TIGHT, caches=[WINDOW]))
    with pytest.raises(ValueError, match=message):
        executor.run(Batch([Row("a", 6, [1], caches=given)]))
