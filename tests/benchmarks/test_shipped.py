"""The benchmark of shipped bugs. Its machinery is tried on an edit to the reference."""

import time
from functools import partial

import pytest
from attrs import evolve

from benchmarks.shipped import catalogue, cpu_clock, report, trial, witnesses
from benchmarks.shipped.apart import ForkError, once_apart
from benchmarks.shipped.bug import Before, Bug, Host
from benchmarks.shipped.planting import sound
from stepcheck import Config, Scenario, ScriptedRequest
from stepcheck_adapters.reference import Reference
from tests.benchmarks.shipped import each_bug_of, flaws

HOST = Host("stepcheck", "0.1.0", "stepcheck_adapters.reference:Reference")
SUBMIT = "stepcheck_adapters.reference:Reference.submit"
WITNESS = Scenario(Config(8, 2, 2, 4, 8), [ScriptedRequest("a", [5, 6], 2)])


def bug_with(code, breaks=None):
    edits = (Before(SUBMIT, "(self._router", code),)
    return Bug(
        name="x", host=HOST, upstream="", summary="", edits=edits, witness=WITNESS, breaks=breaks
    )


DROPS = bug_with("if canary(request.max_tokens == 2): return", breaks="work-conserving")


def tried(bug, engine=None, seconds=0.5, shrink=False):
    return once_apart(lambda: trial.run(bug, engine or sound(HOST), 0, seconds, shrink))


@each_bug_of("transformers")
def test_a_witness_of_transformers_is_live_and_conforms_without_its_edits(part, number):
    assert flaws(part, number) == []


@each_bug_of("sglang")
def test_a_witness_of_sglang_is_live_and_conforms_without_its_edits(part, number):
    assert flaws(part, number) == []


def test_a_third_of_each_family_is_sealed():
    development, sealed = map(catalogue.families, (catalogue.DEVELOPMENT, catalogue.SEALED))
    assert sealed.keys() <= development.keys()
    for family, bugs in development.items():
        held_back = len(sealed.get(family, ()))
        assert held_back == (len(bugs) + held_back) // 3, family


def test_no_two_bugs_have_one_name():
    names = [bug.name for part in catalogue.PARTS for bug in catalogue.bugs(part)]
    repeats = len(names) - len(set(names))
    assert repeats == 0


def test_a_flawed_witness_is_told_from_a_sound_one():
    bugs = [DROPS, evolve(DROPS, breaks="output"), bug_with("canary(False)")]
    assert witnesses.flaws_of(HOST, bugs) == [
        [],
        ["it breaks work-conserving, and should break output"],
        ["it does not trigger the canary"],
    ]


def test_an_edit_that_fits_no_line_is_an_error():
    bug = evolve(DROPS, edits=(Before(SUBMIT, "no such words", "pass"),))
    with pytest.raises(ForkError, match="does not have ' no such words'"):
        witnesses.flaws_of(HOST, [bug])


def test_a_bug_is_reached_then_triggered_then_detected():
    result = tried(DROPS, seconds=20, shrink=True)
    assert report.line(result).endswith("shrunk to 1 request |")
    assert 0 < result.reached.scenarios <= result.triggered.scenarios <= result.detected.scenarios
    assert result.message and not result.unrelated
    assert report.totals([result]) == "Of 1 trials: 1 reached, 1 triggered, 1 detected."


@pytest.mark.parametrize("condition", [False, True])
def test_a_miss_says_whether_the_bug_was_triggered(condition):
    result = tried(bug_with(f"canary({condition})"))
    assert result.reached and bool(result.triggered) == condition and not result.detected
    assert "missed in" in report.line(result)


def test_a_failure_that_needs_no_edit_is_no_detection():
    class Deaf(Reference):
        def submit(self, request):
            if len(request.prompt) == 1:
                super().submit(request)

    result = tried(bug_with("canary(True)"), Deaf)
    assert result.unrelated and not result.detected


def test_the_clock_counts_a_worker_s_work_and_nobody_s_sleep():
    def work(seconds):
        until = time.process_time() + seconds
        while time.process_time() < until:
            time.time()

    def elapsed():
        cpu_clock.install()
        start = time.time()
        time.sleep(0.5)
        once_apart(partial(work, 0.1))
        return time.time() - start

    assert 0.09 < once_apart(elapsed) < 0.5
