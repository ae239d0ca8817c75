"""Further stop tokens, for a request and for the whole engine."""

import json

import pytest
from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck_adapters.reference import Reference
from tests.command import stepcheck

END_OF_TURN, END_OF_TEXT = 151645, 151643


def engine_that_keeps(of_the_request, of_the_config):
    class Forgetful(Reference):
        def __init__(self, config, executor):
            kept = config.stop_tokens[of_the_config]
            super().__init__(evolve(config, stop_tokens=kept), executor)

        def submit(self, request):
            super().submit(evolve(request, stop_tokens=request.stop_tokens[of_the_request]))

    return Forgetful


def broken_rules(engine):
    target, shape = Target("engine", engine), Shape(on="several_stop_tokens")
    outcomes = (play(engine, generate(target, Choices(seed), shape)) for seed in range(30))
    return {outcome.violation.rule for outcome in outcomes if outcome.violation}


ALL, FIRST, LAST = slice(None), slice(1), slice(-1, None)


def test_an_engine_that_keeps_them_all_conforms():
    assert not broken_rules(engine_that_keeps(ALL, ALL))


@pytest.mark.parametrize("kept", [(FIRST, ALL), (LAST, ALL), (ALL, FIRST), (ALL, LAST)])
def test_an_engine_that_forgets_one_is_caught(kept):
    assert "output" in broken_rules(engine_that_keeps(*kept))


@pytest.mark.parametrize(("named", "status"), [({}, 1), ({"stop_tokens": [END_OF_TEXT]}, 0)])
def test_a_recording_may_end_on_a_token_that_its_header_names(tmp_path, named, status):
    limits = {"max_batch_tokens": 8, "max_batch_requests": 1, "block_size": 4, "num_blocks": 2}
    row = {"request_id": "a", "start": 0, "tokens": [7], "blocks": [1], "sampled": [END_OF_TEXT]}
    output = {"request_id": "a", "tokens": [END_OF_TEXT], "finish": "stop"}
    lines = [
        {"format": 1, "config": {**limits, "max_model_len": 8, **named}},
        {
            "event": "submitted",
            "id": "a",
            "prompt": [7],
            "max_tokens": 5,
            "stop_token": END_OF_TURN,
        },
        {"event": "ran", "rows": [row]},
        {"event": "stepped", "outputs": [output]},
        {"event": "end"},
    ]
    (tmp_path / "run.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    assert stepcheck("check", tmp_path / "run.jsonl").exit_code == status
