"""The commands behind `exec:COMMAND` and `--python`."""

import json
import math
import os
import shlex
import shutil
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from stepcheck.files.errors import InputError
from stepcheck_adapters.stdio import bootstrap
from stepcheck_adapters.stdio.client import Remote, engine_of
from stepcheck_adapters.stdio.forkserver import ForkServer
from stepcheck_adapters.stdio.process import Process, run_command
from stepcheck_spec.engine import Engine

_PACKAGES = (
    "stepcheck",
    "stepcheck_adapters",
    "stepcheck_kernels",
    "stepcheck_reference",
    "stepcheck_spec",
)
_START_TIMEOUT = "STEPCHECK_START_TIMEOUT"


def command_engine(command: str, folder: Path) -> type[Engine]:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot split the command {command!r}: {error}") from error
    if not words:
        raise InputError("exec: must be followed by a command")
    words[0] = _program(words[0], folder)
    begin = partial(Process, partial(run_command, words, folder))
    return engine_of(Remote(f"`{command.strip()}`", begin, _start_timeout(60)), folder)


def python_engine(python: str, name: str, start: Path) -> type[Engine]:
    begin = partial(Process, ForkServer(serving_command(python, name, start), Path.cwd()).start)
    return engine_of(Remote(f"{name} in {python}", begin, _start_timeout(600)), Path.cwd())


def serving_command(python: str, name: str, start: Path) -> list[str]:
    """What serves the adapter `name` in an interpreter, or in the environment at that folder."""
    if (inside := Path(python, "bin", "python")).exists():
        python = str(inside)
    specs = filter(None, map(find_spec, _PACKAGES))
    folders = {spec.name: str(Path(spec.origin or "").parents[1]) for spec in specs}
    lending = [_program(python, Path.cwd()), bootstrap.__file__, json.dumps(folders)]
    return [*lending, "stepcheck.engines.serve", name, str(start)]


def _program(name: str, folder: Path) -> str:
    """Links stay as they are, or a virtual environment's python would lose its packages."""
    if os.sep not in name:
        if found := shutil.which(name):
            return str(Path(found).absolute())
        hint = f"; for the file in {folder}, write ./{name}" if (folder / name).is_file() else ""
        raise InputError(f"there is no program {name!r} on the PATH{hint}")
    path = folder / (Path(name).expanduser() if name.startswith("~/") else name)
    if not path.is_file():
        raise InputError(f"there is no file {path}")
    if not os.access(path, os.X_OK):
        raise InputError(f"{path} is not executable")
    return str(path.absolute())


def _start_timeout(default: float) -> float:
    text = os.environ.get(_START_TIMEOUT) or default
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise InputError(f"{_START_TIMEOUT} must be a number of seconds above 0, not {text!r}")
    return seconds
