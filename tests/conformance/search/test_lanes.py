"""Plain scenarios, and those with a specialised feature, each get about half of the search."""

from contextlib import suppress

import pytest
from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import features_in
from stepcheck.search.focus import Focus
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job, Spent
from stepcheck.search.lanes import Lanes
from stepcheck_adapters.reference import Reference
from stepcheck_spec.cache_records import CACHE_FEATURES

SPECIALISED = {*CACHE_FEATURES, "media", "offload", "disaggregation"}


class AConnector(Reference):
    profile = evolve(Reference.profile, features={"offload", "prefix_cache"}, promises=())


class Counting(Harness):
    steps = specialised_steps = 0

    def play(self, scenario, terms):
        results = super().play(scenario, terms)
        steps = results[0].outcome.steps
        self.steps += steps
        self.specialised_steps += steps * bool(features_in(scenario) & SPECIALISED)
        return results


@pytest.mark.parametrize(
    ("engine", "least", "most"), [(Reference, 0.35, 0.6), (AConnector, 0.7, 1)]
)
def test_the_share_of_specialised_scenarios(engine, least, most):
    with Sandbox(engine) as sandbox, suppress(Spent):
        harness = Counting(Target(engine.__name__, engine), sandbox)
        lanes = Lanes(Job(harness, Allowance(400)), Choices(0), Focus())
        while True:
            lanes.explore()
    assert least < harness.specialised_steps / harness.steps <= most


def test_a_seed_gives_the_same_run_whatever_the_order_of_sets(project):
    def run(hash_seed):
        flags = "--engine=reference", "--stepcheck-scenarios=500", "--stepcheck-no-corpus"
        status, output = project.run("pytest", "conformance", *flags, PYTHONHASHSEED=hash_seed)
        assert status == 0, output
        return project.report()["steps"], project.report()["rules"]

    assert run("1") == run("2")
