"""Whatever a command does, the user is told, and no process stays behind."""

import shlex
import signal
import sys

import pytest

from stepcheck import AdapterError
from stepcheck.engines.registry import find_engine
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck.run.sandbox import Sandbox
from tests.adapters.stdio.support import ABORTS, connected
from tests.conformance.run.test_crashes import eventually, is_alive

ENGINE = """
import json, os, signal, subprocess, sys, time
children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, {escape})]
pids = os.getpid(), os.getppid(), *(each.pid for each in children)
print(*pids, file=open("pids", "a"), flush=True)
for line in sys.stdin:
    call = json.loads(line)["call"]
    if call == {call!r}:
        print("my last words", file=sys.stderr, flush=True)
        {misdeed}
    hello = dict(protocol=1, answers=["fit"], profile=dict(timeout={timeout}))
    print(json.dumps(dict(reply=call, **hello if call == "hello" else dict())), flush=True)
"""


def misbehaving(project, call, misdeed, timeout=60):
    escape = sys.platform == "linux"
    project.write(
        "engine.py", ENGINE.format(call=call, misdeed=misdeed, timeout=timeout, escape=escape)
    )
    return f"exec:{shlex.quote(sys.executable)} -S engine.py"


def check(project, name):
    with connected(name, project.root) as engine, Sandbox(engine) as sandbox:
        return sandbox.trace(Target("mine", engine).adapt(ABORTS))[0].violation


def assert_all_gone(project):
    pids = list(map(int, (project.root / "pids").read_text().split()))
    assert pids
    eventually(lambda: not any(map(is_alive, pids)))


@pytest.mark.parametrize(
    ("call", "misdeed", "words"),
    [
        ("hello", "print('Loading...')", "'Loading...' is not a JSON object"),
        ("hello", "sys.exit(3)", "ended (exit status 3) before it replied to hello"),
        ("hello", """print('{"reply":"hello","protocol":2,"new":1}')""", "speaks version 2"),
        ("fit", "os.kill(os.getpid(), 9)", "ended (signal 9"),
        ("fit", """print('{"call":"run","rows":[]}')""", "outside a scenario"),
        ("fit", """print('{"reply":"fit","config":{"ranks":0}}')""", "'ranks' must be >= 1"),
        ("step", """print('{"level":"info"}')""", "logs belong on stderr"),
        ("step", """print('{"reply":"step",')""", "is not valid JSON"),
        ("step", """print('{"reply":"submit"}')""", "replied to 'submit' instead"),
        ("step", """print('{"reply":"step","output":[]}')""", "did you mean 'outputs'?"),
        ("step", "while True: os.write(1, b'x' * 65536)", "a line of more than 64 MiB"),
    ],
)
def test_a_breach_is_a_set_up_fault(project, call, misdeed, words):
    with pytest.raises(AdapterError) as fault:
        check(project, misbehaving(project, call, misdeed))
    assert words in str(fault.value)
    assert "| my last words" in str(fault.value)
    assert_all_gone(project)


@pytest.mark.parametrize("call", ["hello", "fit"])
def test_a_hang_outside_a_scenario_is_a_set_up_fault(project, monkeypatch, call):
    monkeypatch.setenv("STEPCHECK_START_TIMEOUT", "5" if call == "hello" else "")
    name = misbehaving(project, call, "os.write(1, b'{}'); time.sleep(600)", timeout=2)
    with pytest.raises(AdapterError, match=f"(?s)not reply to {call}.*no newline.*my last words"):
        check(project, name)
    assert_all_gone(project)


@pytest.mark.parametrize(
    ("misdeed", "clause", "words"),
    [
        ("sys.exit(0)", "exits", "step() ended the process (exit status 0)"),
        ("os.kill(os.getpid(), signal.SIGTERM)", "exits", "signal 15"),
        ("time.sleep(600)", "hangs", "timeout of 2 s"),
        ("while True: os.write(2, b'my last words\\n' * 4096)", "hangs", "timeout of 2 s"),
    ],
)
def test_dying_or_hanging_in_a_scenario_breaks_no_crash(project, misdeed, clause, words):
    timeout = 2 if clause == "hangs" else 60
    violation = check(project, misbehaving(project, "step", misdeed, timeout))
    assert (violation.rule, violation.clause) == ("no-crash", clause)
    assert words in violation.message
    assert "my last words" in violation.traceback
    assert_all_gone(project)


def test_only_the_tail_of_a_flood_is_kept(project):
    flood = "sys.stderr.write('noise\\n' * 3_000_000 + 'the end'); sys.exit(1)"
    with pytest.raises(AdapterError, match=r"\| the end$") as fault:
        check(project, misbehaving(project, "fit", flood))
    assert len(str(fault.value)) < 1000


def test_start_up_is_no_part_of_a_calls_timeout(project):
    name = misbehaving(project, "hello", "time.sleep(2.5)", timeout=2)
    assert check(project, name).clause == "last-request"  # It serves nothing, but gets that far.


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_an_interrupted_run(project, how):
    name = misbehaving(project, "step", "open('hangs', 'w'); time.sleep(600)")
    with project.start("pytest", "conformance", f"--engine={name}") as suite:
        eventually((project.root / "hangs").exists)
        suite.send_signal(how)
        suite.wait()
    assert len((project.root / "pids").read_text().splitlines()) == 2
    assert_all_gone(project)


@pytest.mark.parametrize(
    ("name", "python", "message"),
    [
        ("exec: ", None, "must be followed by a command"),
        ("exec:'engine", None, "No closing quotation"),
        ("exec:minimal_engine.py", None, "write ./minimal_engine.py"),
        ("exec:./minimal_engine.py", None, "is not executable"),
        ("exec:true", sys.executable, "cannot be given an interpreter"),
        ("reference", "no/python", "there is no file"),
    ],
)
def test_a_command_that_cannot_run_is_bad_input(project, name, python, message):
    with pytest.raises(InputError, match=message):
        find_engine(name, project.root, python)
