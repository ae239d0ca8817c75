"""Users' own Hypothesis properties: `scenarios`, `check`, and the two under plain pytest."""

import os
import re
import time
from bdb import BdbQuit

import pytest
from attrs import evolve
from hypothesis import Phase, example, given, seed, settings
from hypothesis import strategies as st
from hypothesis.database import InMemoryExampleDatabase
from hypothesis.errors import DeadlineExceeded

from benchmarks.shrinking import failures
from examples.minimal_engine import MinimalEngine
from stepcheck import (
    AdapterError,
    Config,
    Feature,
    InputError,
    Known,
    Request,
    Scenario,
    ScriptedRequest,
    check,
    load_scenario,
)
from stepcheck.engines.target import Target
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.model import continuation
from stepcheck.strategies import scenarios
from stepcheck_adapters.reference import PhasedReference, Reference
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_spec.features.catalogue import problems
from tests.project import CHECKOUT, Project

CONFIG = Config(
    max_batch_tokens=8, max_batch_requests=2, block_size=2, num_blocks=8, max_model_len=8
)
ONE = Scenario(CONFIG, [ScriptedRequest("a", (5, 6, 7), 2)])
THREE = Scenario(CONFIG, [ScriptedRequest(id, (5, 6), 2) for id in "abc"])
PAGE = (CHECKOUT / "docs/how-to/property-tests.md").read_text()
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE, re.S)

DEFAULTS = settings(deadline=200, suppress_health_check=(), derandomize=False, database=None)
"""Hypothesis's own, which it relaxes in CI."""


def sample(strategy, count=25):
    drawn = []

    @seed(0)
    @settings(DEFAULTS, max_examples=count, deadline=None, phases=[Phase.generate])
    @given(strategy)
    def collect(scenario):
        drawn.append(scenario)

    collect()
    return drawn


def with_profile(engine, **changes):
    return type("Mine", (engine,), {"profile": evolve(engine.profile, **changes)})


def raising(error):
    class Raises(MinimalEngine):
        def step(self):
            raise error

    return Raises


class IgnoresSeats(MinimalEngine):
    def __init__(self, config, executor):
        super().__init__(evolve(config, max_batch_requests=99), executor)


class LeaksOnAbort(MinimalEngine):
    def abort(self, request_id):
        self.sequences.pop(request_id, None)


class KeepsItsPlaceWhenPreempted(MinimalEngine):
    def release(self, sequence):
        self.free += sequence.blocks
        sequence.blocks = []


class Fussy(Reference):
    """Its blocks are of 4, and it caches prefixes only in a pool of an even size."""

    @classmethod
    def fit(cls, config):
        cached = config.prefix_cache and config.num_blocks % 2 == 0
        return evolve(config, block_size=4, prefix_cache=cached)


# The run.


def test_the_run_has_the_steps_and_each_answer():
    aborted = ScriptedRequest("b", (8, 9), 5, arrives=1, aborts=2)
    run = check(MinimalEngine, Scenario(CONFIG, [*ONE.requests, aborted]))
    a, b = run.requests["a"], run.requests["b"]
    assert (a.tokens, a.finish, a.aborted) == (continuation(None, (5, 6, 7), 2), "length", False)
    assert (b.tokens, b.finish, b.aborted) == (continuation(None, (8, 9), 1), None, True)
    rows = [[(row.request_id, row.start) for row in step.rows] for step in run.steps]
    assert rows == [[("a", 0)], [("a", 3), ("b", 0)], []]
    assert [output.finish for output in run.steps[1].outputs] == ["length", None]
    assert run.known is None and "output" in run.exercised


def test_an_engine_may_be_named_and_a_scenario_loaded(tmp_path):
    scenario_file.save(tmp_path / "one.json", ONE)
    assert check("reference", load_scenario(str(tmp_path / "one.json"))).scenario == ONE


def test_a_broken_rule_is_named_with_its_story():
    with pytest.raises(AssertionError, match=r"(?s)^request-limit broken at step 0.*c arrived"):
        check(IgnoresSeats, THREE)


@pytest.mark.parametrize(
    "engine, scenario, message",
    [
        (MinimalEngine, evolve(ONE, cache_resets=[1]), "does not declare cache_reset"),
        (Fussy, ONE, "changes block_size from 2 to 4"),
        (MinimalEngine, evolve(ONE, requests=ONE.requests * 2), "two requests have the id"),
        (MinimalEngine, evolve(ONE, requests=[Request("a", (5,), 1)]), "ScriptedRequest"),
        (MinimalEngine, "one.json", "expected a stepcheck.Scenario"),
        (ONE, MinimalEngine, "expected a subclass of stepcheck.Engine"),
    ],
)
def test_what_cannot_be_played_is_refused(engine, scenario, message):
    with pytest.raises(InputError, match=message):
        check(engine, scenario)


# Exceptions.


@pytest.mark.parametrize("error", [KeyError("lost"), SystemExit(3)])
def test_a_crash_is_caused_by_the_engines_own_exception(error):
    with pytest.raises(AssertionError, match=r"^no-crash") as caught:
        check(raising(error), ONE)
    assert caught.value.__cause__ is error


@pytest.mark.parametrize(
    "kind", [BdbQuit, KeyboardInterrupt, pytest.exit.Exception, pytest.fail.Exception]
)
@pytest.mark.parametrize("wrapper", [None, RuntimeError, AdapterError])
def test_an_interruption_passes_through(kind, wrapper):
    error = interruption = kind()
    if wrapper:
        error = wrapper("the adapter's own words")
        error.__cause__ = interruption
    with pytest.raises(kind) as caught:
        check(raising(error), ONE)
    assert caught.value is interruption


def test_an_engine_that_never_starts_is_the_adapters_fault():
    class Unbuildable(MinimalEngine):
        def __init__(self, config, executor):
            raise TypeError("no such argument")

    with pytest.raises(AdapterError, match="no such argument"):
        check(Unbuildable, ONE)


# Excuses, and the project's rules.


def known(tmp_path, rule, scenario, **fields):
    scenario_file.save(tmp_path / "known.json", scenario)
    return Known(rule, "understood", tmp_path / "known.json", **{"matching": "."} | fields)


def test_a_waived_rule_may_be_broken():
    engine = with_profile(IgnoresSeats, waivers={"request-limit": "it has no seats"})
    assert check(engine, THREE).waived == {"request-limit"}


def test_a_known_defect_excuses_and_is_replayed_once(tmp_path):
    defect = known(tmp_path, "request-limit", THREE)
    engine = with_profile(IgnoresSeats, known=[defect])
    assert check(engine, ONE).known is None
    assert check(engine, THREE).known == defect
    defect.scenario.unlink()
    assert len(check(engine, THREE).steps[-1].rows) == 3


@pytest.mark.parametrize(
    "rule, scenario, fields",
    [
        ("request-limit", ONE, {}),
        ("request-limit", THREE, {"when": lambda scenario: False}),
        ("output", THREE, {}),
    ],
    ids=["no longer fails", "other scenarios", "another rule"],
)
def test_a_known_defect_excuses_nothing_else(tmp_path, rule, scenario, fields):
    engine = with_profile(IgnoresSeats, known=[known(tmp_path, rule, scenario, **fields)])
    with pytest.raises(AssertionError, match=r"^request-limit"):
        check(engine, THREE)


@pytest.mark.parametrize("die", [lambda: time.sleep(600), lambda: os._exit(1)])
def test_the_replay_of_a_known_hang_or_exit_leaves_the_test_alive(tmp_path, die):
    class Dies(MinimalEngine):
        def step(self):
            if len(self.sequences) == len(THREE.requests):
                die()
            raise KeyError

    defect = known(tmp_path, "no-crash", THREE)
    assert check(with_profile(Dies, known=[defect], timeout=0.3), ONE).known == defect


def test_the_projects_own_rules_are_checked(project, monkeypatch):
    project.write("pyproject.toml", '[tool.stepcheck]\nrules = ["alone.py:Alone"]')
    project.write(
        "alone.py",
        """
        from stepcheck import Rule

        class Alone(Rule):
            id = "alone"

            def on_batch(self, batch, results):
                if len(batch.rows) > 1:
                    self.fail("two rows")
        """,
    )
    check(MinimalEngine, THREE)
    monkeypatch.syspath_prepend(project.root)
    monkeypatch.chdir(project.root)
    with pytest.raises(AssertionError, match=r"^alone broken at step 0: two rows"):
        check(MinimalEngine, THREE)


# Narrowing.


def features_of(scenario, engine=Reference):
    return Target("engine", engine).features_of(scenario)


BUILDS_ON = {
    "drafter_cache": ["drafts"],
    "offload": ["prefix_cache"],
    "disaggregation": ["prefix_cache"],
}


@pytest.mark.parametrize("feature", sorted(Reference.profile.features))
def test_a_feature_can_be_the_only_one_and_always_used(feature):
    features = {feature, *BUILDS_ON.get(feature, ())}
    for scenario in sample(scenarios(Reference, features=features, always=[feature]), 10):
        assert features_of(scenario) == features
        assert list(problems(scenario)) == []
        check(Reference, scenario)


@pytest.mark.parametrize(
    "ruled_out",
    [{"offload", "disaggregation"}, {*CACHE_FEATURES, "data_parallel"}],
    ids=["caches", "transfers"],
)
def test_all_features_that_go_together_can_be_used_at_once(ruled_out):
    features = Reference.profile.features - ruled_out
    for scenario in sample(scenarios(Reference, features=features, always=features)):
        assert features_of(scenario) == features
        check(Reference, scenario)


def test_the_allowed_features_come_and_go():
    drawn = sample(scenarios(Reference, features=[Feature.ABORT, "drafts"]), 300)
    assert {" ".join(sorted(features_of(each))) for each in drawn} == {
        *("", "abort", "drafts", "abort drafts")
    }


def test_pinned_fields_and_options_hold():
    pins = {
        "num_blocks": 6,
        "block_size": st.sampled_from([2, 7]),
        "options": {"watermark": st.just(0.9), "any_interval": 2},
    }
    configs = [each.config for each in sample(scenarios(PhasedReference, config=pins))]
    assert {(each.num_blocks, each.block_size) for each in configs} == {(6, 2), (6, 7)}
    assert all(each.options == {"watermark": 0.9, "any_interval": 2} for each in configs)


@pytest.mark.parametrize(
    "arguments", [{"always": ["prefix_cache"]}, {"config": {"prefix_cache": True}}]
)
def test_what_fit_keeps_only_sometimes_holds_always(arguments):
    for scenario in sample(scenarios(Fussy, **arguments)):
        assert scenario.config.prefix_cache and Fussy.fit(scenario.config) == scenario.config


@pytest.mark.parametrize(
    "engine, arguments, message",
    [
        (Reference, {"features": ["abrt"]}, "did you mean 'abort'"),
        (Reference, {"always": ["abrt"]}, "did you mean 'abort'"),
        (Reference, {"features": "abort"}, "takes a list"),
        (MinimalEngine, {"always": ["drafts"]}, "does not declare the feature drafts"),
        (MinimalEngine, {"config": {"ranks": 2}}, "does not declare the feature data_parallel"),
        (Reference, {"features": [], "always": ["abort"]}, "must be in `features` too"),
        (Reference, {"features": [], "config": {"overlap": 1}}, "overlap is not in `features`"),
        (Reference, {"always": ["overlap"], "config": {"overlap": 0}}, "overlap is in `always`"),
        (Reference, {"config": {"blocksize": st.just(2)}}, "did you mean 'block_size'"),
        (PhasedReference, {"config": {"options": {"watermak": 1}}}, "did you mean 'watermark'"),
        (Reference, {"config": {"block_size": 0}}, "must be >= 1"),
        (Reference, {"config": {"block_size": [2, 4]}}, "must be of type int"),
        (Reference, {"config": {"max_model_len": 1}}, "not even one token"),
        (Fussy, {"config": {"block_size": 2}}, "changes block_size from 2 to 4"),
        (Fussy, {"always": ["prefix_cache"], "config": {"num_blocks": 5}}, "turns off prefix"),
    ],
)
def test_arguments_that_cannot_be_met_are_refused_at_once(engine, arguments, message):
    with pytest.raises(InputError, match=message):
        scenarios(engine, **arguments)


def test_a_drawn_value_that_fit_changes_is_refused():
    with pytest.raises(InputError, match="changes block_size from 2 to 4"):
        sample(scenarios(Fussy, features=[], config={"block_size": st.just(2)}))


# Hypothesis's own machinery.


@pytest.mark.parametrize(
    "engine, most", [(IgnoresSeats, 2), (LeaksOnAbort, 2), (KeepsItsPlaceWhenPreempted, 3)]
)
def test_hypothesis_shrinks_a_fault_to_a_few_requests(engine, most):
    runs = (failures(engine, number, examples=500) for number in range(20))
    failed = next(each for each in runs if len(each[0].requests) > most)
    assert len(failed[-1].requests) <= most


def test_an_example_and_then_the_database_come_first():
    played, database = [], InMemoryExampleDatabase()

    def run(*phases):
        @settings(DEFAULTS, database=database, phases=phases, max_examples=1000)
        @example(ONE)
        @given(scenarios(IgnoresSeats, features=[], config={"max_batch_requests": 1}))
        def conforms(scenario):
            played.append(scenario)
            check(IgnoresSeats, scenario)

        played.clear()
        with pytest.raises(AssertionError, match=r"^request-limit"):
            conforms()

    run(Phase.generate)  # With one seat, most scenarios fail. A seed would turn the database off.
    failure = played[-1]
    run(Phase.explicit, Phase.reuse)
    assert played[:2] == [ONE, failure]


class Slow(MinimalEngine):
    """Building it outlasts the deadline, and `fit` takes as long as a test says."""

    delays = iter(())

    @classmethod
    def fit(cls, config):
        time.sleep(next(cls.delays, 0))
        return config

    def __init__(self, config, executor):
        time.sleep(0.3)
        super().__init__(config, executor)


def test_a_slow_engine_trips_neither_the_deadline_nor_the_health_check(monkeypatch):
    strategy = scenarios(Slow)
    monkeypatch.setattr(Slow, "delays", iter([1.1]))

    @seed(0)
    @settings(DEFAULTS, max_examples=3)
    @given(strategy)
    def conforms(scenario):
        check(Slow, scenario)

    conforms()


def test_the_users_own_time_still_counts():
    @seed(0)
    @settings(DEFAULTS, deadline=20, phases=[Phase.generate])
    @given(scenarios(MinimalEngine))
    def dawdles(scenario):
        check(MinimalEngine, scenario)
        time.sleep(0.1)

    with pytest.raises(DeadlineExceeded):
        dawdles()


# As a user runs it.


def test_the_pages_examples_pass_in_a_plain_folder(tmp_path):
    project = plain_folder(tmp_path, "\n".join(EXAMPLES))
    project.engine("pass")
    status, output = project.run("pytest", "--hypothesis-seed=0")
    assert status == 0 and "3 passed" in output, output


def test_the_first_example_tells_of_a_fault(tmp_path):
    project = plain_folder(tmp_path, EXAMPLES[0])
    project.engine("def abort(self, request_id): raise KeyError(request_id)")
    project.write(  # Shrinking is tested above, and takes most of the time.
        "conftest.py",
        """
        from hypothesis import Phase, settings

        settings.register_profile("unshrunk", phases=[Phase.generate])
        settings.load_profile("unshrunk")
        """,
    )
    status, output = project.run("pytest", "--hypothesis-seed=0")
    assert status == 1 and "AssertionError: no-crash broken at step" in output, output
    assert "direct cause" in output and "ScriptedRequest(" in output


def plain_folder(root, tests):
    project = Project(root, empty=True)
    project.write("minimal_engine.py", (CHECKOUT / "examples/minimal_engine.py").read_text())
    project.write("test_mine.py", tests)
    return project


def test_an_adapters_import_of_everything_needs_no_test_library(project):
    project.write("light.py", "import sys\nfrom stepcheck import *\nprint(*sys.modules)")
    status, output = project.run("light", PYTHONPATH=str(project.root))
    assert status == 0 and not {"hypothesis", "pytest"} & set(output.split())
