"""A user's repository, outside the checkout, in which the real commands are run."""

import json
import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
HEADER = """
import os, signal, time
from attrs import evolve
from stepcheck import *
from minimal_engine import MinimalEngine
"""


class Project:
    def __init__(self, root, python=sys.executable, empty=False):
        self.root = root
        self.python = python
        root.mkdir(parents=True, exist_ok=True)
        if empty:
            return
        self.write("conformance/test_engine.py", "from stepcheck.suite import *")
        self.write("minimal_engine.py", (CHECKOUT / "examples/minimal_engine.py").read_text())

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def engine(self, body, after=""):
        """Write `Mine`, a subclass of the example engine, and what comes after it."""
        body = textwrap.indent(textwrap.dedent(body), "    ")
        self.write("mine.py", f"{HEADER}\nclass Mine(MinimalEngine):\n{body}\n{after}")

    def start(self, *arguments, **environment):
        inherited = {key: value for key, value in os.environ.items() if "PYTEST" not in key}
        return subprocess.Popen(
            [self.python, "-P", "-m", *arguments],
            cwd=self.root,
            env={**inherited, "COLUMNS": "200", **environment},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell's background job ignores Ctrl-C, and its children would inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    def run(self, *arguments, **environment):
        with self.start(*arguments, **environment) as process:
            output, _ = process.communicate(timeout=400)
        return process.returncode, output

    def suite(self, *flags, engine="mine.py:Mine"):
        return self.run("pytest", "conformance", f"--engine={engine}", *flags)

    def report(self, folder=".stepcheck"):
        return json.loads((self.root / folder / "report.json").read_text())

    def with_verdict(self, verdict):
        return {rule for rule, got in self.report()["rules"].items() if got["verdict"] == verdict}
