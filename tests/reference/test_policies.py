import pytest

from stepcheck_adapters.reference import PhasedReference, Reference, StaticReference
from stepcheck_reference import Phased
from stepcheck_reference.votes import Quorum
from stepcheck_spec.records import Exclusion

from .toys import finishes, play, request, start

EVERY_STEP = {"all_interval": 1, "any_interval": 1}


def test_the_default_attempt_points():
    points = {steps: Phased().attempt_point(steps) for steps in range(701)}
    assert [steps for steps in points if points[steps] is Quorum.ANY] == [*range(100, 701, 100)]
    assert [steps for steps in points if points[steps] is Quorum.ALL] == [*range(0, 700, 70)]


@pytest.mark.parametrize(
    ("ranks_with_a_prompt", "kinds"),
    [((), "dddddd"), ((0,), "ddddpd"), ((1,), "ddddpd"), ((0, 1), "ddpddd")],
)
def test_an_all_point_needs_every_rank_and_an_any_point_one(ranks_with_a_prompt, kinds):
    engine, model = start(PhasedReference, ranks=2, options={"all_interval": 2, "any_interval": 4})
    play(engine, 1)
    steps = play(engine, 5, *(request("ab"[r], 2, 9, rank=r) for r in ranks_with_a_prompt))
    assert model.kinds(0) == model.kinds(1) == kinds
    assert list(steps[0].excluded.values()) == [Exclusion("step-type")] * len(ranks_with_a_prompt)


def test_the_second_vote_falls_back_to_decoding_when_nothing_fits():
    engine, model = start(PhasedReference, max_batch_requests=1, options=EVERY_STEP)
    steps = play(engine, 4, request("a", 2, 3), request("b", 2, 1))
    assert model.kinds() == "pddp"
    assert model.collectives == [(0, "wants-prefill"), (0, "has-prefill")] * 4
    assert steps[1].excluded == {"b": Exclusion("request-limit", 1, 0)}


def test_a_rank_with_only_decodes_runs_a_placeholder_in_a_prefill_step():
    engine, model = start(PhasedReference, ranks=2, options=EVERY_STEP)
    play(engine, 3, request("a", 2, 9))
    [step] = play(engine, 1, request("b", 2, 9, rank=1))
    assert [(batch.kind, len(batch.rows)) for batch in model.batches[-2:]] == [
        ("prefill", 0),
        ("prefill", 1),
    ]
    assert step.excluded == {"a": Exclusion("step-type")}


@pytest.mark.parametrize(
    ("prompt", "excluded"),
    [(10, {"a": Exclusion("step-type")}), (11, {"b": Exclusion("watermark", 6, 5)})],
)
def test_the_watermark_closes_admission_only_above_it(prompt, excluded):
    engine, _ = start(PhasedReference, num_blocks=10, options=EVERY_STEP | {"watermark": 0.5})
    play(engine, 1, request("a", prompt, 5))
    assert play(engine, 1, request("b", 1, 1))[0].excluded == excluded


def test_a_begun_prefill_continues_above_the_watermark():
    limits = {"max_batch_tokens": 2, "num_blocks": 4, "chunked_prefill": True}
    engine, model = start(PhasedReference, **limits)
    assert finishes(play(engine, 4, request("a", 7, 1))) == {"a": "length"}
    assert model.kinds() == "pppp"


def test_what_stalls_deepinfer_at_its_watermark_is_served():
    limits = {"max_batch_tokens": 3, "max_batch_requests": 2, "num_blocks": 4, "max_model_len": 5}
    engine, _ = start(PhasedReference, **limits, chunked_prefill=True)
    steps = play(engine, 100, request("a", 2, 3), request("b", 1, 4))
    assert finishes(steps) == {"a": "length", "b": "length"}


@pytest.mark.parametrize("variant", [Reference, PhasedReference, StaticReference])
def test_an_abort_between_chunks_frees_the_blocks(variant):
    limits = {"max_batch_tokens": 1, "max_batch_requests": 1, "block_size": 1, "num_blocks": 4}
    engine, _ = start(variant, **limits, max_model_len=3, chunked_prefill=True)
    assert play(engine, 1, request("a", 2, 1))[0].free_blocks == (2,)
    engine.abort("a")
    assert engine.step().free_blocks == (4,)


def test_mixed_ranks_state_the_kind_that_is_true_of_all():
    engine, model = start(Reference, ranks=3)
    play(engine, 2, request("a", 2, 4))
    play(engine, 3, request("b", 2, 1, rank=1))
    assert model.kinds(0) == model.kinds(1) == model.kinds(2) == "pdmdd"


def test_a_static_batch_leaves_a_free_seat_empty():
    engine, model = start(StaticReference, max_batch_requests=2)
    steps = play(engine, 4, request("a", 1, 3), request("b", 1, 1), request("c", 1, 1))
    assert ["".join(model.rows(step)) for step in range(4)] == ["ab", "a", "a", "c"]
    assert steps[1].excluded == {"c": Exclusion("batch-closed")}


@pytest.mark.parametrize("option", [{"all_interval": 0}, {"any_interval": 0}, {"watermark": 1.5}])
def test_a_senseless_option_is_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        Phased(**option)
