"""Whatever an adapter narrows or claims, its engine fails or is plainly not checked."""

from itertools import product

import pytest

from stepcheck import AdapterError
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.report.verdicts import Report
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job
from stepcheck.search.results import Results
from stepcheck.search.settings import Settings
from stepcheck_adapters.reference import Reference
from stepcheck_spec.records import Reason
from stepcheck_spec.rules.catalogue import CORE
from tests.conformance.report import cheats

SHAPES = Shape(load=loads.ORDINARY), Shape(load=loads.TINY, pool="tight", on=["abort"])


def report_on(engine):
    target = Target("cheat", engine)
    with Sandbox(engine) as sandbox:
        job = Job(Harness(target, sandbox), Allowance())
        for seed, shape in product(range(60), SHAPES):
            job.play(generate(target, Choices(seed), shape))
    results = Results("cheat", engine.profile, job.totals)
    return Report(results, Settings(scenarios=60))


@pytest.mark.parametrize(
    ("engine", "rules", "verdict"),
    [
        (Reference, "reclaim dp-step-type exclusion-reason cache-capacity", "pass"),
        (cheats.OutOfReach, "token-budget request-limit cache-capacity", "not-exercised"),
        (cheats.Tiny, "kv-integrity continuous-admission", "not-exercised"),
        (cheats.InventedCount, "reclaim", "fail"),
        (cheats.HiddenLeak, "reclaim", "fail"),
        (cheats.always("decode"), "dp-step-type", "fail"),
        (cheats.always("prefill"), "dp-step-type", "fail"),
        (cheats.always("mixed"), "dp-step-type", "not-exercised"),
        (cheats.PrefillsBehindACache, "dp-step-type", "not-exercised"),
        (cheats.blaming("weather"), "exclusion-reason", "not-exercised"),
        *((cheats.blaming(reason), "exclusion-reason", "fail") for reason in Reason),
    ],
)
def test_the_verdict_is_earned(engine, rules, verdict):
    results = report_on(engine).rules
    assert {results[rule].verdict for rule in rules.split()} == {verdict}


def test_an_engine_that_refuses_everything_only_passes_for_not_crashing():
    results = report_on(cheats.NothingFits).rules
    assert [rule.id for rule in CORE if results[rule.id].verdict == "pass"] == ["no-crash"]


def test_the_report_says_what_it_took_on_trust():
    honest = report_on(Reference)
    assert (honest.rules["reclaim"].remark, "NARROW" in str(honest.notes())) == ("", False)
    assert "free_blocks" in report_on(cheats.InventedCountOfAVastPool).rules["reclaim"].remark
    assert "NARROW SEARCH: the adapter holds max_batch_tokens to 2" in str(
        report_on(cheats.Tiny).notes()
    )


def test_patience_has_a_limit():
    with pytest.raises(AdapterError, match="patience is at most"):
        Target("cheat", cheats.Patient)
