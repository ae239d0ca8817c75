"""--stepcheck-focus, and the triples that the search insists on."""

import time
from itertools import combinations, product

import pytest

from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.run.in_process import InProcess
from stepcheck.scenarios.edits import features_in
from stepcheck.search.budget import Searches
from stepcheck.search.focus import Focus
from stepcheck.search.harness import Harness
from stepcheck.search.settings import Settings
from stepcheck_adapters.reference import PhasedReference, Reference
from stepcheck_spec.cache_records import CACHE_FEATURES
from tests.project import Project


def played(engine, **settings):
    player = InProcess(engine)
    harness = Harness(Target("engine", engine), player)
    for _, job in Searches(harness, Settings(corpus=False, **settings), time.time()).jobs():
        job()
    return [scenario for scenario, _ in player.traces]


def test_a_focused_run_has_its_features_and_options():
    scenarios = played(PhasedReference, scenarios=60, focus=("drafts", "watermark=0.5"))
    assert all(each.config.draft_tokens for each in scenarios)
    assert all(each.config.options["watermark"] == 0.5 for each in scenarios)


def test_a_focused_rule_gets_the_shapes_that_strain_it():
    scenarios = played(Reference, scenarios=40, focus=("no-needless-row",))
    assert all(each.config.overlap for each in scenarios)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("draft", "did you mean 'drafts'"),
        ("true-counters", "not declared or promised"),
        ("watermark=2", "unknown value of watermark"),
    ],
)
def test_a_wrong_word_is_an_error(word, message):
    with pytest.raises(InputError, match=message):
        Focus.of([word], PhasedReference.profile)


def test_a_focused_run_says_that_it_is_no_full_check(tmp_path):
    project = Project(tmp_path)
    flags = "--stepcheck-focus=abort, overlap", "--stepcheck-scenarios=40", "--stepcheck-no-corpus"
    status, output = project.suite(*flags, engine="reference")
    assert (status, project.report()["focus"]) == (0, ["abort", "overlap"]), output
    assert "FOCUSED ON abort, overlap" in output
    assert project.suite(*flags, "--stepcheck-accept=so", engine="reference")[0] == 4


def test_every_three_features_meet_in_a_short_run():
    """Those that few deployments have are drawn seldom, and meet each of the others in a pair."""
    seldom = {*CACHE_FEATURES, "media", "offload", "disaggregation"}
    usual = Reference.profile.features - {"soak", "oversize"} - seldom
    used = {frozenset(features_in(scenario)) for scenario in played(Reference, scenarios=700)}
    wanted = [*map(set, combinations(usual, 3)), *map(set, product(seldom, usual))]
    unmet = [each for each in wanted if not any(each <= features for features in used)]
    assert unmet == [{"disaggregation", "data_parallel"}], "these two rule each other out"
