"""Rewrite each table in docs/tutorial/scheduling.md from the command above it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TUTORIAL = ROOT / "docs/tutorial/scheduling.md"
_COMMAND_AND_TABLE = re.compile(r"(```sh\n(stepcheck .* --markdown)\n```\n\n)(?:\|.*\n)+")


def table(command: str) -> str:
    words = [sys.executable, "-m", *shlex.split(command)]
    printed = subprocess.run(words, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    return "".join(line for line in printed.splitlines(keepends=True) if line.startswith("|"))


def current_tutorial() -> str:
    return _COMMAND_AND_TABLE.sub(lambda match: match[1] + table(match[2]), TUTORIAL.read_text())


if __name__ == "__main__":
    TUTORIAL.write_text(current_tutorial())
