"""No finding and no file is lost, no secret is kept, and a run always ends."""

import os
import shlex
import signal
import stat
import sys
import time

import psutil
import pytest

from stepcheck.engines.secrets import hidden, masked
from tests.command import stepcheck
from tests.conformance.failures.engines import LEAKS_ON_ABORT, ONE_REQUEST, scenario

FEW = "--stepcheck-scenarios=10", "--stepcheck-no-corpus"
RARE = """
def submit(self, request):
    assert request.prompt[:2] != {}
    super().submit(request)
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def test_a_rare_failure_is_played_until_it_conforms_and_is_its_own_engines(project):
    other = "class Other(MinimalEngine):" + RARE.format((888, 889)).replace("\n", "\n    ")
    project.engine(RARE.format((777, 778)), after=other)
    for name, prompt in (("Mine", [777, 778]), ("Other", [888, 889])):
        own = project.write(
            "conformance/scenarios/rare.json", scenario({"prompt": prompt, "max_tokens": 1})
        )
        assert project.suite("--stepcheck-scenarios=10", engine=f"mine.py:{name}")[0] == 1
        own.unlink()
    assert project.suite(*FEW)[0] == 1
    assert "777, 778" in (project.root / ".stepcheck/no-crash.json").read_text()

    project.engine("pass", after=other)
    assert project.suite(*FEW)[0] == 0
    assert [path.parent.name[:5] for path in project.root.glob(".stepcheck/saved/*/*")] == ["Other"]

    # What another engine has found is not filed under this one's reason.
    project.engine(RARE.format((888, 889)), after=other)
    assert project.suite(*FEW, engine="mine.py:Other")[0] == 1
    assert project.suite(*FEW, "--stepcheck-accept=unrelated")[0] == 0
    assert project.report()["known"] == []


@pytest.mark.parametrize("name", ["summary.md", "report.json", "report.html", "reclaim.json"])
@pytest.mark.parametrize("engine", ["reference", "mistyped"])
def test_a_report_replaces_no_file_of_the_users(project, name, engine):
    theirs = project.write(f"docs/{name}", ONE_REQUEST)
    status, output = project.suite(*FEW, "--stepcheck-report=docs", engine=engine)
    assert (status, f"docs/{name} is not" in output) == (pytest.ExitCode.USAGE_ERROR, True)
    assert (theirs.read_text(), [*theirs.parent.iterdir()]) == (ONE_REQUEST, [theirs])


def test_a_report_replaces_an_earlier_one(project):
    project.engine(LEAKS_ON_ABORT)
    for _ in range(2):
        assert project.suite("--stepcheck-scenarios=60", "--stepcheck-report=out")[0] == 1


@pytest.mark.parametrize(
    "command",
    [
        ("replay", "one.json", "--record"),
        ("explain", "one.json", "--html"),
        ("simulate", "w.csv", "--html"),
        ("simulate", "w.csv", "--record"),
    ],
    ids=" ".join,
)
def test_a_command_replaces_only_what_it_wrote_for_that_purpose(project, monkeypatch, command):
    monkeypatch.chdir(project.root)
    project.write("one.json", ONE_REQUEST)
    project.write("w.csv", "arrived_at,num_prefill_tokens,num_decode_tokens\n0,4,2\n")
    for name in ("out", "out", "out.gz", "out.gz") if "--record" in command else ("out", "out"):
        assert stepcheck(*command, name, "--engine=reference").exit_code == 0
    os.mkfifo("pipe")
    other = "explain" if command[0] != "explain" else "replay"
    stepcheck(
        other,
        "one.json",
        "--engine=reference",
        "--html" if other == "explain" else "--record",
        "other",
    )
    before = {name: (project.root / name).read_bytes() for name in ("minimal_engine.py", "other")}
    for name in (*before, "pipe"):
        result = stepcheck(*command, name, "--engine=mistyped")
        assert (result.exit_code, f"{name} is not a" in result.output) == (2, True)
    assert before == {name: (project.root / name).read_bytes() for name in before}


def test_two_outputs_are_two_files_and_two_workloads_two_baselines(project, monkeypatch):
    monkeypatch.chdir(project.root)
    for name, tokens in (("w.csv", 4), ("b/w.csv", 5)):
        project.write(name, f"arrived_at,num_prefill_tokens,num_decode_tokens\n0,{tokens},2\n")
    both = stepcheck("simulate", "w.csv", "--engine=reference", "--html=out", "--record=./out")
    assert (both.exit_code, "two outputs" in both.output) == (2, True)

    assert stepcheck("simulate", "w.csv", "--engine=reference", "--accept").exit_code == 0
    refused = stepcheck("simulate", "b/w.csv", "--engine=reference", "--accept")
    assert (refused.exit_code, "is the baseline of w.csv" in refused.output) == (2, True)
    assert stepcheck("simulate", "w.csv", "--engine=reference", "--gate").exit_code == 0
    project.write("w.csv", "arrived_at,num_prefill_tokens,num_decode_tokens\n0,9,2\n")
    assert stepcheck("simulate", "w.csv", "--engine=reference", "--accept").exit_code == 0


def test_only_its_owner_may_read_a_recording(project):
    file, out = project.write("one.json", ONE_REQUEST), project.root / "run.jsonl"
    for _ in range(2):
        assert stepcheck("replay", file, "--engine=reference", "--record", out).exit_code == 0
        assert stat.S_IMODE(out.stat().st_mode) == 0o600
        out.chmod(0o644)


def test_a_worker_that_is_busy_in_c_code_ends_with_the_suite(project):
    project.engine("""
    def step(self):
        with open("pid.draft", "w") as file:
            file.write(str(os.getpid()))
        os.rename("pid.draft", "pid")
        sum(range(10**15))
    """)
    with project.start("pytest", "conformance", "--engine=mine.py:Mine") as suite:
        wait_until((project.root / "pid").exists)
        worker = psutil.Process(int((project.root / "pid").read_text()))
        suite.terminate()
    try:
        wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)
    except AssertionError:
        worker.kill()
        raise
    except psutil.NoSuchProcess:
        assert not worker.is_running()


@pytest.mark.parametrize("flags", [[], ["-n2"]])
def test_ctrl_c_says_what_was_found_and_saved(project, flags):
    project.engine(LEAKS_ON_ABORT)
    command = "pytest", "conformance", "--engine=mine.py:Mine", "--stepcheck-time=300", *flags
    with project.start(*command) as suite:
        wait_until((project.root / ".stepcheck/reclaim.json").exists)
        for process in (
            psutil.Process(suite.pid),
            *psutil.Process(suite.pid).children()[: 2 * len(flags)],
        ):
            process.send_signal(signal.SIGINT)
        output, _ = suite.communicate(timeout=120)
    assert suite.returncode == pytest.ExitCode.INTERRUPTED
    assert ".stepcheck/reclaim.json: mine.py:Mine breaks reclaim" in output


@pytest.mark.parametrize(
    ("command", "shown"),
    [
        ("env API_KEY=s3cr3t ./engine", "env 'API_KEY=***' ./engine"),
        ("env 'NOTE=s3cr3t and more' THREADS=4 ./engine", "env 'NOTE=***' THREADS=4 ./engine"),
        ("./engine --api-key s3cr3t --max-tokens 64", "./engine --api-key '***' --max-tokens 64"),
        ("./engine --hf-token=s3cr3t", "./engine '--hf-token=***'"),
        ("./engine https://me:s3cr3t@host/x", "./engine 'https://me:***@host/x'"),
        ("sh -c 'cd x && TOKEN=s3cr3t ./engine'", "sh -c 'cd x && TOKEN=*** ./engine'"),
        ("docker run --env=NOTE=s3cr3t image", "docker run '--env=NOTE=***' image"),
        ("./engine --set=api_key=s3cr3t", "./engine '--set=api_key=***'"),
        ("./engine -H 'x-api-key: s3cr3t'", "./engine -H 'x-api-key: ***'"),
        ("./engine -H 'Authorization: Basic s3cr3t'", "./engine -H 'Authorization: Basic ***'"),
        ("./engine 'http://host/?key=s3cr3t&n=2'", "./engine 'http://host/?key=***&n=2'"),
        ("env PYTHONPATH=src ./engine --fast", "env PYTHONPATH=src ./engine --fast"),
    ],
)
def test_a_secret_is_masked(command, shown):
    assert masked(f"exec:{command}") == f"exec:{shown}"
    assert "s3cr3t" not in hidden(f"exec:{command}", command)


def test_no_report_holds_a_secret(project):
    project.engine("def abort(self, request_id): raise ValueError(os.environ['API_KEY'])")
    serve = shlex.join([sys.executable, "-m", "stepcheck", "serve", "--engine=mine.py:Mine"])
    engine, junit = f"exec:env API_KEY=sk-0123456789 {serve}", "--junitxml=.stepcheck/junit.xml"
    flags = "--stepcheck-scenarios=60", "--stepcheck-no-corpus", junit
    for more, status in (((), 1), (("--stepcheck-accept=later",), 0), ((), 0)):
        ended, output = project.suite(*flags, *more, engine=engine)
        assert ended == status, output
        paths = [
            *project.root.glob(".stepcheck/**/*"),
            *project.root.glob("conformance/baseline/**/*"),
        ]
        texts = [output, *map(str, paths), *(path.read_text() for path in paths if path.is_file())]
        assert [text for text in texts if "0123456789" in text] == []
    assert "API_KEY=***" in project.report()["engine"]
    assert project.report()["versions"]["hypothesis"]
