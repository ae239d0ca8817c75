"""The real model agrees with the shadow, and stands in for it where the shadow is blind."""

import json
import re
import shlex

import pytest
from attrs import evolve

from benchmarks.faults import CATALOGUE
from benchmarks.faults.notation import ask, case
from examples.minimal_engine import MinimalEngine
from stepcheck import Batch, Profile, Row
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.generators.scenario import generate
from stepcheck.run import real_model
from stepcheck.run.runner import Observer, play
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import loads, scenario_file
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.shapes import Shape
from stepcheck.search import corpus
from stepcheck.search.budget import Worker
from stepcheck.search.comparisons import Comparisons
from stepcheck.search.excuses import Excuses
from stepcheck.search.harness import Harness
from stepcheck.search.job import Listener
from stepcheck.search.pipeline import run_suite
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck_adapters.reference import PhasedReference, Reference, StaticReference
from stepcheck_spec.cache_records import Cache, Table
from stepcheck_spec.events import Ran
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.kv import KvIntegrity
from tests import unusual
from tests.project import CHECKOUT, Project

pytest.importorskip("torch")

from stepcheck.run.logits import LogitCheck

FAULTS = {fault.name: fault for fault in CATALOGUE}


def is_modelled(scenario):
    """The model has only full and window layers, sees no item and follows no transfer."""
    kinds = {cache.kind for cache in scenario.config.caches}
    has_items = any(request.media for request in scenario.requests)
    return kinds <= {"full", "window"} and not (has_items or scenario.config.moves_kv)


KV_FAULTS = [
    fault
    for fault in CATALOGUE
    if "kv-integrity" in fault.rules
    and is_modelled(fault.witness)
    and play(fault.engine(), fault.witness).violation.rule == "kv-integrity"
]
UNUSUAL = {
    unusual.SparseWriteSlots: Feature.DRAFTS,
    unusual.BlocksWithWriteSlots: Feature.CHUNKED_PREFILL,
    unusual.HugeBlockIds: Feature.NAMESPACE,
    unusual.NumpyScalars: Feature.DRAFTS,
    unusual.CopyOnWrite: Feature.PREFIX_CACHE,
    unusual.RewritesSharedBlock: Feature.PREFIX_CACHE,
    unusual.Swaps: Feature.CACHE_RESET,
    unusual.Defragments: Feature.CHUNKED_PREFILL,
    unusual.RefusesReset: Feature.CACHE_RESET,
    unusual.Threads: Feature.DATA_PARALLEL,
    unusual.RunsAhead: Feature.OVERLAP,
    unusual.WildDrafts: Feature.DRAFTS,
}
"""Each with a feature that brings out what is odd about it."""


class Recorder(Observer):
    def __init__(self):
        self.events = []

    def saw(self, event, checker):
        self.events.append(event)


def record(engine, scenario):
    recorder = Recorder()
    return play(engine, scenario, recorder).violation, recorder.events


def sample(engine, *features):
    target = Target(engine.__name__, engine)
    for feature in features:
        for load in (loads.CONTENDED, loads.REPEATED):
            choices = Choices(f"{target.name} {feature} {load}")
            yield generate(target, choices, Shape(load=load, on=[feature]))


def assert_both_pass(check, engine, scenario):
    violation, events = record(engine, scenario)
    assert violation is None
    assert check.first_mismatch(scenario.config, events) is None, scenario


def with_profile(engine, **changes):
    return type(engine.__name__, (engine,), {"profile": evolve(engine.profile, **changes)})


@pytest.fixture(scope="module")
def check():
    return LogitCheck()


@pytest.fixture
def blind_shadow(monkeypatch):
    monkeypatch.setattr(KvIntegrity, "on_batch", lambda self, ran: None)


@pytest.mark.parametrize("engine", [Reference, PhasedReference, StaticReference])
def test_the_reference_gets_the_logits_of_a_dense_pass(check, engine):
    for scenario in sample(engine, *sorted(engine.profile.features)):
        assert_both_pass(check, engine, scenario)


@pytest.mark.parametrize("engine", UNUSUAL)
def test_so_do_unusual_engines(check, engine):
    for scenario in sample(engine, UNUSUAL[engine]):
        assert_both_pass(check, engine, scenario)


@pytest.mark.parametrize("engine", [unusual.CopyOnWrite, unusual.Swaps, unusual.Defragments])
def test_their_copies_matter(check, engine):
    def without_copies(event):
        return evolve(event, batch=evolve(event.batch, copies=())) if type(event) is Ran else event

    scenario = case(ask((7, 8, 9), 9), ask((7, 8, 9, 9), 6, at=1), blocks=6)
    scenario = evolve(
        scenario, config=evolve(scenario.config, prefix_cache=engine is unusual.CopyOnWrite)
    )
    assert_both_pass(check, engine, scenario)
    events = list(map(without_copies, record(engine, scenario)[1]))
    assert check.first_mismatch(scenario.config, events)


@pytest.mark.parametrize("beside", [[], [Cache()], [Cache(kind="state"), Cache(lookahead=1)]])
def test_a_window_is_read_to_its_oldest_position_and_no_further(check, beside):
    span, scenario = 4, case(ask(range(2, 11), 6), blocks=90)
    caches = [*beside, Cache(kind="window", span=span, block_size=1)]
    scenario = evolve(scenario, config=evolve(scenario.config, caches=caches))
    violation, events = record(Reference, scenario)
    assert violation is None

    def misaddressed(age):
        def change(row):
            blocks = list(row.caches[-1].blocks)
            if row.start >= age:
                blocks[row.start - age] = blocks[row.start]
            return evolve(row, caches=[*row.caches[:-1], Table(blocks=blocks)])

        return [
            evolve(each, batch=evolve(each.batch, rows=list(map(change, each.batch.rows))))
            if type(each) is Ran
            else each
            for each in events
        ]

    assert check.first_mismatch(scenario.config, misaddressed(span)) is None
    assert check.first_mismatch(scenario.config, misaddressed(span - 1))


@pytest.mark.parametrize("fault", KV_FAULTS, ids=lambda fault: fault.name)
def test_the_model_alone_sees_a_kv_fault_in_the_same_batch(check, fault):
    _, events = record(fault.engine(), fault.witness)
    assert check.first_mismatch(fault.witness.config, events).event == len(events) - 1
    assert_both_pass(check, fault.base, fault.witness)


def test_those_faults_span_prefixes_namespaces_and_resets():
    named = {"hash_omits_parent", "hash_omits_namespace", "reset_does_nothing"}
    assert named < {fault.name for fault in KV_FAULTS}


@pytest.mark.parametrize("name", ["hash_omits_parent", "drafts_not_charged"])
def test_a_fault_that_the_shadow_sees_keeps_its_verdict(name):
    scenario = scenario_file.load(corpus.FOLDER / f"fault-{name.replace('_', '-')}.json")
    engine = FAULTS[name].engine()
    with Sandbox(engine, model=True) as sandbox:
        assert sandbox.play(scenario).violation == play(engine, scenario).violation is not None


def test_a_known_failure_does_not_excuse_a_mismatch(blind_shadow):
    fault = FAULTS["hash_omits_namespace"]
    known = Known("kv-integrity", "any", "any.json", lambda scenario: True)
    target = Target("mine", with_profile(fault.engine(), known=[known]))
    with Sandbox(target.engine, model=True) as sandbox:
        excuses = Excuses(target, [known], Comparisons(target))
        [played] = Harness(target, sandbox, excuses).play(fault.witness)
    assert played.new[0].violation.clause == "logits"


@pytest.mark.parametrize(
    ("name", "rule", "all_compared"),
    [
        ("hash_omits_parent", "kv-integrity", False),
        ("no_slots_for_drafts", "cache-capacity", False),
        ("drafts_pass_model_length", "batch-shape", False),
        ("drafts_not_charged", "token-budget", True),
        ("no_limit_on_admission", "request-limit", True),
    ],
)
def test_a_waived_break_is_no_mismatch(name, rule, all_compared):
    fault = FAULTS[name]
    waivers = dict.fromkeys([*fault.rules, "kv-integrity"], "on purpose")
    engine = with_profile(fault.engine(), waivers=waivers, promises=())
    with Sandbox(engine, model=True) as sandbox:
        outcome = sandbox.play(fault.witness)
    assert outcome.violation is None
    assert rule in outcome.waived
    assert (outcome.uncompared == 0) == all_compared


def test_nonsense_never_reaches_the_model_and_no_row_compared_is_no_pass(tmp_path):
    class Babbles(MinimalEngine):
        profile = Profile(waivers={"batch-shape": "on purpose"})

        def step(self):
            self.executor.run(Batch([Row("nobody", -3, [], num_drafts=2)], rank=7))
            return super().step()

    settings = Settings(scenarios=5, corpus=False, model=True, folder=tmp_path)
    with pytest.raises(InputError, match="could compare no row"):
        run_suite(Target("mine", Babbles), settings, SharedJobs(tmp_path), Worker(), Listener())


def test_rows_are_counted_up_to_the_first_that_is_too_long(monkeypatch):
    monkeypatch.setattr(real_model, "MOST_POSITIONS", 5)
    with Sandbox(MinimalEngine, model=True) as sandbox:
        outcome = sandbox.play(case(ask(3, 5)))
    assert (outcome.compared, outcome.uncompared) == (3, 3)  # The last request has a row too.


def test_hidden_addresses_are_refused_before_the_search():
    with Sandbox(unusual.Hidden, model=True) as sandbox:
        harness = Harness(Target("hidden", unusual.Hidden), sandbox)
        with pytest.raises(InputError, match="hides its addresses"):
            harness.smoke_test()


def test_a_mismatch_fails_the_run_and_its_command_repeats_it(tmp_path):
    project = Project(tmp_path)
    project.write(
        "mine.py",
        """
        from attrs import evolve
        from benchmarks.faults import hash_omits_namespace
        from stepcheck.search import reproducer
        from stepcheck_spec.rules.kv import KvIntegrity

        class Mine(hash_omits_namespace):
            profile = evolve(
                hash_omits_namespace.profile,
                features={"prefix_cache", "namespace", "chunked_prefill"},
                promises=(),
            )

        KvIntegrity.on_batch = lambda self, ran: None
        reproducer.SHRINK_SECONDS = 3600  # A busy machine must shrink as far as any other.
        """,
    )
    environment = {"PYTHONPATH": str(CHECKOUT)}
    flags = ["--stepcheck-model", "--stepcheck-no-corpus", "--stepcheck-scenarios=300"]
    status, output = project.run(
        "pytest", "conformance", "--engine=mine.py:Mine", *flags, **environment
    )

    assert status == 1, output
    assert project.with_verdict("fail") == {"kv-integrity"}
    rows = project.report()["model"]["compared_rows"]
    assert rows > project.report()["scenarios"]
    assert f"compared with a dense pass: {rows:,}." in output
    assert len(json.loads((tmp_path / ".stepcheck/kv-integrity.json").read_text())["requests"]) == 2

    [cause] = project.report()["rules"]["kv-integrity"]["causes"]
    assert "on a real model, the logits of request" in cause["explanation"]
    command = shlex.split(re.search(r"Run it again:  (.*)", output)[1])
    assert project.run(*command, **environment) == (1, cause["explanation"] + "\n")


def test_only_the_flag_needs_torch(tmp_path):
    project = Project(tmp_path)
    project.write("conftest.py", "import sys; sys.modules['torch'] = None")
    flags = ["--stepcheck-no-corpus", "--stepcheck-scenarios=10"]

    assert project.suite(*flags, engine="reference")[0] == 0
    assert project.report()["model"] is None
    status, output = project.suite(*flags, "--stepcheck-model", engine="reference")
    assert status == 4
    assert "the real model needs torch: in a checkout, pip install '.[torch]'" in output
    assert "Traceback" not in output
