"""The commands behind `exec:COMMAND` and `--python`."""

import json
import math
import os
import shlex
import shutil
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from attrs import evolve

from stepcheck.engines.secrets import hidden, masked
from stepcheck.files.errors import InputError
from stepcheck_adapters.origins import Origin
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
    name = f"exec:{command}"
    shown = masked(name).removeprefix("exec:").strip()
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise InputError(f"cannot split the command {shown!r}: {error}") from error
    if not words:
        raise InputError("exec: must be followed by a command")
    if "=" in words[0] and not (folder / words[0]).exists():
        raise InputError(f"to set a variable, begin the command with env: exec:env {shown}")
    words[0] = _program(words[0], folder)
    begin = partial(Process, partial(run_command, words, folder), partial(hidden, name))
    remote = Remote(f"`{shown}`", begin, _start_timeout(60))
    if not remote.hello.origins:
        remote.hello = evolve(remote.hello, origins=(_origin(words, folder),))
    return engine_of(remote, folder)


def python_engine(
    python: str, name: str, start: Path, path: Sequence[str] = (), folder: Path | None = None
) -> type[Engine]:
    """`path` takes the place of PYTHONPATH, and `folder` that of the working directory."""
    command, folder = serving_command(python, name, start), folder or Path.cwd()
    if path:
        command[:0] = _program("env", folder), f"PYTHONPATH={os.pathsep.join(path)}"
    begin = partial(Process, ForkServer(command, folder).start)
    return engine_of(Remote(f"{name} in {python}", begin, _start_timeout(600)), folder)


def _origin(words: Sequence[str], folder: Path) -> Origin:
    """For a command that does not say: the last file that it names, as in `env A=1 node e.js`."""
    # `Path.is_file` raises for a word that is too long to be a file's name.
    files = [folder / word for word in words if os.path.isfile(folder / word)]  # noqa: PTH113
    return Origin(files[-1].name, os.path.normpath(files[-1]))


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
