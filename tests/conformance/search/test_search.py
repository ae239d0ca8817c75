"""The search finds faults by itself, and shrinks them. Counts, not clocks, bound every test."""

from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest
from attrs import evolve

from benchmarks.faults import CATALOGUE
from benchmarks.hunt import hunt, shrunk
from examples.minimal_engine import MinimalEngine
from stepcheck import Batch
from stepcheck.engines.target import Target
from stepcheck.generators.exhaustive import SCOPES
from stepcheck.generators.scenario import generate
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import loads
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck.search import corpus
from stepcheck.search.focus import Focus
from stepcheck.search.guided import GuidedSearch
from stepcheck.search.harness import Harness
from stepcheck.search.job import Allowance, Job, Spent
from stepcheck.search.reproducer import Reducer
from stepcheck_adapters.reference import Reference
from stepcheck_spec.records import Feature


def explore(engine, until, scenarios=6000):
    with Sandbox(engine) as sandbox:
        harness = Harness(Target(engine.__name__, engine), sandbox)
        job = Job(harness, Allowance(scenarios))
        search = GuidedSearch(job, Choices(0), Focus())
        with suppress(Spent):
            while not until(job.totals):
                search.explore()
        return search, list(map(Reducer(harness, sandbox).reproducer, job.totals.findings.values()))


SMALL_FAULTS = [fault for fault in CATALOGUE if len(fault.witness.requests) <= 2]


@pytest.mark.parametrize("fault", SMALL_FAULTS[::3], ids=lambda fault: fault.name)
def test_a_fault_is_found_without_the_corpus_and_shrunk(fault):
    finding = hunt(fault.engine(), scenarios=6000).finding
    assert finding
    assert len(shrunk(fault.engine(), finding).scenario.requests) <= 3


def test_a_frequent_failure_does_not_hide_a_rare_one():
    class TwoBugs(MinimalEngine):
        def abort(self, request_id):
            raise NotImplementedError

        def step(self):
            step = super().step()
            if self.config.block_size == 3 and list(step.excluded.values())[2:]:
                self.executor.run(Batch([], rank=1))
            return step

    _, findings = explore(TwoBugs, until=lambda totals: len(totals.findings) > 1)
    assert {finding.violation.rule for finding in findings} == {"no-crash", "batch-shape"}


def test_shrinking_drops_every_needless_feature():
    class CrashesOnAbort(Reference):
        def abort(self, request_id):
            raise NotImplementedError

    _, [finding] = explore(CrashesOnAbort, until=lambda totals: totals.findings)
    [request] = finding.scenario.requests
    assert (len(request.prompt), request.max_tokens, request.aborts) == (1, 1, 0)
    assert Target("reference", Reference).features_of(finding.scenario) == {Feature.ABORT}


def test_the_search_asks_only_for_what_the_engine_takes():
    class Picky(MinimalEngine):
        profile = evolve(MinimalEngine.profile, features={"abort"})

        @classmethod
        def fit(cls, config):
            return evolve(config, block_size=4, chunked_prefill=True)

        def submit(self, request):
            assert self.config == self.fit(self.config)
            assert len(request.prompt) + request.max_tokens <= self.largest_request(self.config)
            assert (request.stop_token, request.namespace, request.priority) == (None, None, 0)
            super().submit(request)

    assert explore(Picky, until=lambda totals: totals.findings, scenarios=1000)[1] == []


def test_requests_span_blocks_even_if_the_engine_insists_on_large_ones_and_a_reserve():
    class Large(MinimalEngine):
        @classmethod
        def fit(cls, config):
            return evolve(config, block_size=64)

        @classmethod
        def largest_request(cls, config):
            return super().largest_request(config) - 100

    target, choices = Target("large", Large), Choices(0)
    scenarios = [generate(target, choices, Shape(load=loads.TINY)) for _ in range(100)]
    spanning = [any(len(request.prompt) > 64 for request in each.requests) for each in scenarios]
    assert sum(spanning) > 50


def test_a_scope_has_every_scenario_once():
    target = Target("reference", Reference)
    scenarios = list(SCOPES[0].scenarios(target))
    # With n request sizes there are n + 2n^2 scripts. Chunking or a budget of 3 gives n = 3, in 4
    # configs; a budget of 2 without chunking gives n = 1. Each comes with one seat and with two.
    assert len(set(scenarios)) == len(scenarios) == 2 * (4 * 21 + 3)


def test_what_a_search_keeps_can_be_resumed_by_an_engine_with_fewer_features(tmp_path):
    search, _ = explore(Reference, until=lambda totals: False, scenarios=200)
    kept = list(islice(search.corpus(), 2000))
    corpus.keep(tmp_path / "kept.jsonl", kept)
    assert list(corpus.kept(Target("reference", Reference), tmp_path / "kept.jsonl")) == kept
    minimal = Target("minimal", MinimalEngine)
    fewer = list(corpus.kept(minimal, tmp_path / "kept.jsonl"))
    assert 0 < len(fewer) < len(kept)
    assert not any(map(minimal.objection, fewer))


def test_the_built_in_corpus_is_played_whole_on_an_engine_with_every_feature():
    played = list(corpus.built_in(Target.named("reference", Path.cwd())))
    assert len(played) == len(corpus.built_in_files()) > 60
