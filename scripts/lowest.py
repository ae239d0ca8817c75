"""Print the lowest version that pyproject.toml allows of each dependency, as pins for pip.

Usage: python scripts/lowest.py [EXTRA...]
"""

import re
import sys
import tomllib
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent / "pyproject.toml"


def pin(requirement: str) -> str:
    if not re.fullmatch(r"[\w.-]+>=[\d.]+", requirement):
        sys.exit(f"{requirement!r} is not of the form NAME>=VERSION")
    return requirement.replace(">=", "==")


if __name__ == "__main__":
    project = tomllib.loads(PROJECT.read_text())["project"]
    extras = [each for name in sys.argv[1:] for each in project["optional-dependencies"][name]]
    print(*map(pin, project["dependencies"] + extras))
