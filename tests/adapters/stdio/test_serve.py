"""A Python adapter gets the same verdicts behind the protocol as in process."""

import json
import shlex
import sys
import sysconfig
import venv
from pathlib import Path

import attr
import pytest
from attrs import evolve

from scripts.schema import FILE, current_schema
from stepcheck import AdapterError
from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.generators.scenario import generate
from stepcheck.run.runner import play
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.loads import TINY
from stepcheck.scenarios.shapes import Shape
from stepcheck_adapters.defects import is_built_in
from stepcheck_adapters.reference import PhasedReference
from stepcheck_adapters.stdio.process import Process
from tests.adapters.stdio.support import ABORTS, FROM_ENGINE, FROM_SUITE, SCHEMA, connected, tap
from tests.project import CHECKOUT
from tests.unusual.scenarios import draw_scenario

SERVE = f"exec:{shlex.quote(sys.executable)} -P -m stepcheck serve --engine"


@pytest.fixture(autouse=True)
def unchanged_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", [each for each in sys.path if "pytest-of" not in each])
    monkeypatch.delitem(sys.modules, "minimal_engine", raising=False)


def validate(traffic):
    """One line of each shape is enough, and jsonschema is slow."""
    for validator, lines in zip((FROM_SUITE, FROM_ENGINE), zip(*traffic, strict=True), strict=True):
        for line in {frozenset(line.split(b'"')[1::2]): line for line in lines}.values():
            validator.validate(json.loads(line))


def test_the_schema_is_that_of_the_records():
    assert FILE.read_text() == current_schema(), "run scripts/schema.py"


def test_the_reference_plays_alike_and_keeps_to_the_schema(monkeypatch):
    FROM_SUITE.check_schema(SCHEMA)
    traffic = tap(monkeypatch)
    with connected(f"{SERVE} reference-phased", CHECKOUT) as engine:
        assert engine.profile == evolve(PhasedReference.profile, tried_on={})
        for seed in range(12):
            scenario = draw_scenario(engine, seed)
            assert play(engine, scenario) == play(PhasedReference, scenario)
    validate(traffic[::7] + traffic[:1] + [each for each in traffic if b"reset" in each[0]])
    calls = {json.loads(line).get("call") for pair in traffic for line in pair}
    assert calls >= {"abort", "reset_cache", "run", "collective"}


def test_a_pause_and_further_stop_tokens_cross_over(monkeypatch):
    traffic = tap(monkeypatch)
    shape = Shape(on={"pause", "several_stop_tokens", "cache_reset"}, load=TINY)
    with connected(f"{SERVE} reference-phased", CHECKOUT) as engine:
        for seed in range(6):
            scenario = generate(Target("served", engine), Choices(seed), shape)
            assert play(engine, scenario) == play(PhasedReference, scenario)
    validate(traffic)
    assert {"pause", "resume"} <= {json.loads(line).get("call") for line, _ in traffic}


def test_a_features_keys_pass_only_to_and_from_an_engine_that_declares_it(project, monkeypatch):
    project.engine("pass")
    traffic = tap(monkeypatch)
    with connected("mine.py:Mine", project.root, sys.executable) as engine:
        assert play(engine, ABORTS).violation is None
    lines = b"".join(line for pair in traffic for line in pair)
    assert b'"stop_token"' in lines
    assert b"stop_tokens" not in lines and b"pause" not in lines


def test_the_server_passes_over_keys_that_it_does_not_know(project, monkeypatch):
    project.engine("pass")
    exchange = Process.exchange

    def from_a_later_suite(self, line, *arguments):
        for record in (b'"config":{', b'"request":{'):
            line = line.replace(record, record + b'"of_tomorrow":[1],')
        return exchange(self, line, *arguments)

    monkeypatch.setattr(Process, "exchange", from_a_later_suite)
    with connected("mine.py:Mine", project.root, sys.executable) as engine:
        assert play(engine, ABORTS).violation is None


def test_fit_and_known_entries_cross_over(project, monkeypatch):
    project.engine("""
    from stepcheck_adapters.defects import defect
    profile = Profile(known=[
        Known("reclaim", "mine", "leak.json", lambda each: each.requests[0].aborts, matching="a+"),
        Known("progress", "built in", defect("vllm-0.35.0-draft-padding-stall"), lambda it: 1 / 0),
    ])
    fit = classmethod(lambda cls, config: evolve(config, block_size=2, options={"x": None}))
    largest_request = classmethod(lambda cls, config: 3)
    """)
    scenario_file.save(project.root / "leak.json", ABORTS)
    traffic = tap(monkeypatch)
    with connected("mine.py:Mine", project.root, sys.executable) as engine:
        for _ in range(2):
            fitted = engine.fit(ABORTS.config)
            assert fitted == evolve(ABORTS.config, block_size=2, options={"x": None})
        assert len(traffic) == 2
        assert engine.largest_request(ABORTS.config) == 3
        own, built_in = engine.profile.known
        assert (own.scenario, own.matching) == (project.root / "leak.json", "a+")
        assert (is_built_in(own), is_built_in(built_in)) == (False, True)
        assert own.when(ABORTS)
        assert not own.when(evolve(ABORTS, requests=[evolve(ABORTS.requests[0], aborts=None)]))
        with pytest.raises(AdapterError, match=r"ZeroDivisionError.*mine\.py:\d"):
            built_in.when(ABORTS)
    validate(traffic)


def without_carets(violation):
    lines = [line for line in violation.traceback.splitlines() if line.strip(" ^~")]
    return evolve(violation, traceback="\n".join(lines))


@pytest.mark.parametrize(
    "misdeed",
    [
        "self.free.clear()",
        "self.release(None)",
        "raise SystemExit",
        "print('out of luck'); os._exit(3)",
    ],
)
def test_a_failure_is_the_same_one(project, misdeed):
    project.engine(f"def abort(self, request_id):\n    {misdeed}")
    with Sandbox(find_engine("mine.py:Mine", project.root)) as sandbox:
        expected = sandbox.play(ABORTS).violation
    with connected("mine.py:Mine", project.root, sys.executable) as engine, Sandbox(engine) as box:
        assert without_carets(box.play(ABORTS).violation) == without_carets(expected)


def test_a_hang_shows_the_adapters_stack_and_costs_no_second_import(project):
    project.engine("""
    print("imported", file=open(__file__ + ".log", "a"), flush=True)
    profile = Profile(timeout=2)
    def abort(self, request_id):
        time.sleep(600)
    """)
    with connected("mine.py:Mine", project.root, sys.executable) as engine, Sandbox(engine) as box:
        # Each try gives the stack a twentieth of a second to arrive.
        hangs = (box.trace(ABORTS)[0].violation for _ in range(10))
        hang = next(each for each in hangs if "in abort" in each.traceback)
        assert (hang.rule, hang.clause) == ("no-crash", "hangs")
        assert "stdio/" not in hang.traceback
        assert box.play(evolve(ABORTS, requests=[])).violation is None
    assert (project.root / "mine.py.log").read_text() == "imported\n"


def test_prints_and_threads_do_not_disturb_the_stream(project):
    project.engine("""
    print("at import")
    def step(self):
        import ctypes, sys
        from concurrent.futures import ThreadPoolExecutor
        ctypes.CDLL(None).puts(b"from C")
        ctypes.CDLL(None).fflush(None)
        print("from Python", sys.stdin.read())
        with ThreadPoolExecutor() as pool:
            list(pool.map(self.executor.collective, [0] * 20, ["barrier"] * 20))
            return pool.submit(super().step).result()
    """)
    with connected("mine.py:Mine", project.root, sys.executable) as engine:
        assert play(engine, ABORTS).violation is None


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("import not_installed", "No module named 'not_installed'"),
        ("profile = Profile(features={'abrot'})", "did you mean 'abort'"),
        ("fit = classmethod(lambda cls, config: 1 / 0)", r"fit\(\) raised ZeroDivisionError"),
        ("def step(self): pass", "must return a Step"),
        ("def step(self): return Step([object()])", r"step.outputs\[0\]: expected an object"),
        ("abort = Engine.abort", "does not define abort"),
    ],
)
def test_a_broken_adapter_is_a_set_up_fault(project, body, message):
    project.engine(body)
    with (
        pytest.raises(AdapterError, match=message),
        connected("mine.py:Mine", project.root, sys.executable) as engine,
    ):
        play(engine, Target("mine", engine).adapt(ABORTS))


def test_an_interpreter_needs_only_attrs_and_numpy_and_the_reproducer_runs(project):
    venv.create(project.root / "bare", symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": project.root / "bare"}))
    for name in ("attr", "attrs", "numpy", "numpy.libs"):
        (packages / name).symlink_to(Path(attr.__file__).parents[1] / name)
    project.engine("""
    import importlib.util
    assert not importlib.util.find_spec("pytest")
    def abort(self, request_id):
        raise KeyError(request_id)
    """)
    flags = "--stepcheck-python=bare/bin/python", "--stepcheck-scenarios=40", "-n2"
    status, output = project.suite(*flags, "--stepcheck-no-corpus")
    assert status == 1, output
    assert project.with_verdict("fail") == {"no-crash"}
    command = shlex.split(output.partition("Run it again:")[2].splitlines()[0])
    status, output = project.run(*command)
    assert status == 1
    assert "abort() raised KeyError" in output
