"""Pauses, from the search to the files and the story."""

import pytest

from benchmarks.faults.notation import ADAPTER, PAUSE, ask, case
from benchmarks.faults.patch import Edit, edited, patched_engine
from stepcheck.engines.target import Target
from stepcheck.features.pause import SUPPORT
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.choices import Choices
from stepcheck_adapters.reference import PhasedReference, Reference, StaticReference
from stepcheck_spec.features.cache_reset import CacheReset
from stepcheck_spec.features.pause import Paused, Resumed
from stepcheck_spec.scenario import Pause
from tests.command import stepcheck
from tests.events import Events

AROUND_NEW_WEIGHTS = case(
    ask(3, 4), ask(3, 2, at=2), overlap=1, pauses=(Pause(1, "wait", lasts=2, reset=True),)
)


def outcomes(engine):
    target = Target("engine", engine)
    for seed in range(15):
        for shape in SUPPORT.strains["pause"]:
            yield play(engine, generate(target, Choices(seed), shape))


@pytest.mark.parametrize("engine", [Reference, PhasedReference, StaticReference])
def test_the_reference_pauses_beside_resets_aborts_overlap_and_ranks(engine):
    played = list(outcomes(engine))
    assert [each.violation for each in played if each.violation] == []
    assert sum("pause" in each.exercised for each in played) > len(played) / 2


@pytest.mark.parametrize(
    ("edit", "symptom"),
    [
        ((PAUSE, "scheduler.abort_all()", "pass"), ("pause", "told")),
        ((PAUSE, "scheduler.settle() if self._complete else", ""), ("pause", "still")),
        ((PAUSE, "self.scheduler.submit(request)", "pass"), ("progress", "stall")),
        ((PAUSE, "or scheduler.idle", "or True"), ("pause", "drains")),
        ((PAUSE, "or scheduler.idle", ""), ("pause", "completes")),
        (
            (ADAPTER, "self._ranks[request.rank]", "self.schedulers[request.rank]"),
            ("pause", "newcomer"),
        ),
    ],
)
def test_the_search_finds_a_faulty_pause(edit, symptom):
    violations = (
        each.violation for each in outcomes(patched_engine(Reference, edited([Edit(*edit)])))
    )
    assert symptom in ((each.rule, each.clause) for each in violations if each)


def test_the_client_resets_only_after_completion_and_then_resumes():
    events = Events()
    assert play(Reference, AROUND_NEW_WEIGHTS, events).violation is None
    actions = events.of((Paused, CacheReset, Resumed))
    assert actions == [Paused("wait", True), CacheReset(True), Resumed()]


def test_an_engine_may_refuse_a_mode():
    class Refuses(Reference):
        def pause(self, mode):
            return False

    outcome = play(Refuses, AROUND_NEW_WEIGHTS)
    assert outcome.violation is None
    assert "pause" not in outcome.exercised


def test_a_pause_is_saved_recorded_checked_again_and_told(tmp_path):
    path, recording = tmp_path / "pause.json", tmp_path / "run.jsonl"
    scenario_file.save(path, AROUND_NEW_WEIGHTS)
    assert scenario_file.load(path) == AROUND_NEW_WEIGHTS
    assert stepcheck("replay", path, "--engine", "reference", "--record", recording).exit_code == 0
    assert stepcheck("check", recording).exit_code == 0
    told = stepcheck("explain", path, "--engine", "reference").output
    assert "a pause (wait) began" in told and "the engine was resumed" in told
