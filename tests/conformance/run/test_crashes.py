"""An engine that hangs or dies gives a verdict, and leaves nothing behind."""

import json
import os
import signal
import time
from pathlib import Path

import pytest

ON_ABORT = """
profile = evolve(MinimalEngine.profile, timeout=2)

def abort(self, request_id):
    {}
"""


@pytest.mark.parametrize(
    ("misdeed", "words"),
    [
        ("while True: pass", ["did not return within the timeout of 2 s", "in abort"]),
        ("print('out of luck'); os._exit(3)", ["exit status 3", "out of luck"]),
        ("os.kill(os.getpid(), signal.SIGSEGV)", ["signal 11", "in abort"]),
        ("raise SystemExit(0)", ["abort() raised SystemExit"]),
        ("raise KeyError('\\x1b[2J')", ["abort() raised KeyError", "mine.py"]),
    ],
)
def test_it_is_a_no_crash_failure_and_the_run_goes_on(project, misdeed, words):
    project.engine(ON_ABORT.format(misdeed))
    status, output = project.suite("--stepcheck-scenarios=300")
    assert status == 1
    assert project.with_verdict("fail") == {"no-crash"}
    assert "batch-shape" in project.with_verdict("pass")
    assert all(word in output for word in words), output
    assert "\x1b" not in output
    saved = json.loads((project.root / ".stepcheck/no-crash.json").read_text())
    assert len(saved["requests"]) == 1


def test_a_rule_broken_before_the_process_dies_is_the_one_charged(project):
    project.engine("""
    def step(self):
        self.executor.run(Batch([Row("nobody", 0, [2])]))
        os._exit(1)
    """)
    assert project.suite("--stepcheck-scenarios=100")[0] == 1
    assert project.with_verdict("fail") == {"batch-shape"}


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    stat = Path(f"/proc/{pid}/stat")
    return not (stat.exists() and " Z " in stat.read_text())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_keeps_its_failures_and_leaves_no_process(project, how):
    project.engine("""
    def abort(self, request_id):
        raise KeyError(request_id)

    def step(self):
        if os.path.exists(".stepcheck/no-crash.json"):
            import subprocess
            helper = subprocess.Popen(["sleep", "600"])
            with open("pids.new", "w") as file:
                file.write(f"{os.getpid()} {helper.pid}")
            os.rename("pids.new", "pids")
            time.sleep(600)
        return super().step()
    """)
    with project.start("pytest", "conformance", "--engine=mine.py:Mine") as suite:
        eventually((project.root / "pids").exists)
        suite.send_signal(how)
        suite.wait()
    for pid in map(int, (project.root / "pids").read_text().split()):
        eventually(lambda pid=pid: not is_alive(pid))
    assert json.loads((project.root / ".stepcheck/no-crash.json").read_text())["requests"]
