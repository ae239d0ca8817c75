import pickle

import numpy as np
import pytest

from scripts.catalogue import SPEC, current_spec
from stepcheck import Batch, Config, Exclusion, Finish, Kind, Output, Profile, Request, Row, Step
from stepcheck_spec import digests
from stepcheck_spec.history import History


def test_the_catalogue_is_current():
    assert SPEC.read_text() == current_spec(), "run scripts/catalogue.py"


def test_a_record_keeps_its_own_copy():
    tokens, table, options = np.array([2, 3]), [7], {"x": 1}
    row, config = Row("a", 0, tokens, table), Config(1, 1, 1, 1, 1, options=options)
    tokens[0], table[0], options["x"] = 9, 9, 9
    assert (row.tokens, row.blocks, config.options) == ((2, 3), (7,), {"x": 1})
    with pytest.raises(TypeError):
        config.options["x"] = 2


def test_a_numpy_scalar_becomes_a_number():
    """Or it would find its way into the limits of a mutated scenario, and into JSON."""
    row, step = Row("a", np.int32(4), [2], num_drafts=np.int64(0)), Step(free_blocks=[np.int8(1)])
    assert set(map(type, (row.start, row.num_drafts, *step.free_blocks))) == {int}


def test_plain_values_are_accepted_and_records_pickle():
    step = Step([Output("a", [2], "stop")], [3], {"b": "queued"})
    batch = Batch([Row("a", 0, [2])], kind="decode", copies=[[1, 2]])
    assert step.outputs[0].finish is Finish.STOP
    assert step.excluded == {"b": Exclusion("queued")}
    assert (batch.kind, batch.copies) == (Kind.DECODE, ((1, 2),))
    for record in (step, batch, Profile(["abort"], options={"x": [1, 2]}), Request("a", [2], 1)):
        assert {pickle.loads(pickle.dumps(record))} == {record}


def test_numpy_and_plain_digests_agree():
    prompt = tuple(range(31_999, 31_000, -1))
    assert digests.of_prompt("x", prompt) == digests.chain(digests.origin("x"), 0, prompt)


def test_either_answer_of_a_random_sampler_is_the_requests_own():
    history = History(Request("a", [9], 5))
    history.record(1, [2, 3])
    history.record(1, [4])
    assert history.first_foreign(1, [4]) is None
    assert history.first_foreign(1, [4, 3]) == 2
    assert history.first_foreign(1, [2, 3]) is None
    assert history.first_foreign(1, [5]) == 1
