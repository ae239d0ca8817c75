"""An id that is used again."""

import json

import pytest
from attrs import evolve

from benchmarks.hunt import hunt
from stepcheck import Config, Output, Scenario, ScriptedRequest, check, load_scenario
from stepcheck.files.errors import InputError
from stepcheck.run.runner import play
from stepcheck_adapters.reference import Reference
from stepcheck_spec.scenario import Pause

CONFIG = Config(16, 2, block_size=2, num_blocks=16, max_model_len=16, overlap=1)
FIRST = ScriptedRequest("a", [7, 8, 9], 6)
RETRY = ScriptedRequest("b", [10, 11], 2, arrives=1, retry=True)


class Hears(Reference):
    def submit(self, request):
        self.ids.append(request.id)
        super().submit(request)


class MatchesResultsById(Reference):
    """What was in flight at an abort goes to whoever has the id when it comes back."""

    stale = ()

    def abort(self, request_id):
        state = self.schedulers[0]._open.get(request_id)
        if state and state.in_flight:
            results, row = state.newest
            self.stale = [Output(request_id, results[row].tokens)]
        super().abort(request_id)

    def step(self):
        stale, self.stale = self.stale, ()
        late = [each for each in stale if each.request_id in self.schedulers[0]._open]
        step = super().step()
        return evolve(step, outputs=[*step.outputs, *late])


@pytest.mark.parametrize(("aborts", "finish"), [(1, "aborted"), (None, "length")])
def test_a_retry_takes_the_id_once_its_predecessor_has_ended(aborts, finish):
    Hears.ids = []
    run = check(Hears, Scenario(CONFIG, [evolve(FIRST, aborts=aborts), RETRY]))
    assert Hears.ids[:2] == ["a", "a"]
    assert (run.requests["a"].finish, len(run.requests["b"].tokens)) == (finish, 2)
    started = next(step.number for step in run.steps for row in step.rows if row.request_id == "b")
    assert started == (aborts or 7)


def test_the_finish_of_an_aborted_request_is_not_held_against_its_aborted_retry():
    too_long = evolve(RETRY, max_tokens=99)
    scenario = Scenario(CONFIG, [evolve(FIRST, aborts=1), too_long], pauses=[Pause(1, "abort")])
    assert play(Reference, scenario).violation is None


def test_the_search_finds_an_old_result_that_lands_on_the_new_request():
    finding = hunt(MatchesResultsById, scenarios=2000).finding
    assert finding.violation.rule == "output"
    assert "id_reuse" in finding.traits


def test_a_file_may_simply_repeat_an_id(tmp_path):
    def load(arrives):
        requests = [{"id": id, "prompt": 3, "max_tokens": 2} for id in "aba"]
        requests[2]["arrives"] = arrives
        limits = {"max_batch_tokens": 8, "max_batch_requests": 2, "max_model_len": 8}
        config = limits | {"block_size": 2, "num_blocks": 8}
        path = tmp_path / "again.json"
        path.write_text(json.dumps({"format": 1, "config": config, "requests": requests}))
        return load_scenario(path)

    scenario = load(arrives=4)
    assert [(each.id, each.retry) for each in scenario.requests[:2]] == [
        ("a", False),
        ("2:a", True),
    ]
    assert all(answer.finish == "length" for answer in check(Reference, scenario).requests.values())
    with pytest.raises(InputError, match="does not arrive later"):
        load(arrives=0)
