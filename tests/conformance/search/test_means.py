"""A search keeps to its time and its memory, whatever limits the adapter insists on."""

import math

import pytest
from attrs import evolve

from benchmarks.faults.notation import ask, case
from examples.minimal_engine import MinimalEngine
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.run.terms import Terms
from stepcheck.scenarios.choices import Choices

PRODUCTION = {
    "max_batch_tokens": 16_384,
    "max_batch_requests": 512,
    "num_blocks": 8000,
    "block_size": 32,
    "max_model_len": 131_072,
    "chunked_prefill": True,
}


@pytest.mark.parametrize(
    ("terms", "steps"),
    [
        (Terms(steps=10), 10),
        (Terms(seconds=0), 4 * 32),
        (Terms(deadline=0), 1),
        (Terms(), math.inf),
    ],
)
def test_a_scenario_that_overruns_is_cut_and_breaks_no_rule(terms, steps):
    outcome = play(
        MinimalEngine, case(ask(1, 200), blocks=128, model_len=256, budget=256), terms=terms
    )
    assert (outcome.violation, outcome.cut, outcome.served) == (None, steps < 200, steps > 200)
    assert outcome.steps == steps or not outcome.cut


def test_a_vast_pool_does_not_make_vast_scenarios():
    class PoolAlone(MinimalEngine):
        @classmethod
        def fit(cls, config):
            return evolve(config, num_blocks=10**5, max_model_len=10**5, chunked_prefill=True)

    target = Target("pool", PoolAlone)
    for seed in range(100):
        scenario = generate(target, Choices(seed))
        assert max(each.max_tokens for each in scenario.requests) < 1200
        assert not play(PoolAlone, scenario, terms=Terms(steps=8000)).cut


def test_production_sizes_pass_in_little_memory_and_the_report_says_what_they_cost(project):
    project.engine(f"""
    import resource
    resource.setrlimit(resource.RLIMIT_AS, (2 * 2**30, 2 * 2**30))

    @classmethod
    def fit(cls, config):
        return evolve(config, **{PRODUCTION})
    """)
    command = "pytest", "conformance", "--engine=mine.py:Mine", "--stepcheck-scenarios=200"
    status, output = project.run(*command, OPENBLAS_NUM_THREADS="1")
    assert status == 0, output
    assert "LARGE LIMITS" in output
    assert "a preemption" in output
    assert "request-limit" in project.with_verdict("not-exercised")
