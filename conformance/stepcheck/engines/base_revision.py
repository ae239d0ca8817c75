"""The engine as it was before the change that a gate is judging.

It is given as an interpreter that has it, as another engine's name, or as a git ref. For a ref,
that revision's files are copied to a folder of ours, and the adapter is served from there with
every import path that lies in the repository pointing into the copy.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from attrs import evolve

from stepcheck.engines.guard import guarded
from stepcheck.engines.identity import Identity
from stepcheck.engines.project_rules import held_to
from stepcheck.engines.registry import find_engine
from stepcheck.engines.remote import python_engine
from stepcheck.engines.secrets import masked
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck_spec.engine import Engine
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.rules.own import own_rules


def base_target(base: str, head: Target, identity: Identity, scratch: Path) -> Target | None:
    """None if the adapter is new since that revision. The copy goes into `scratch`."""
    try:
        engine = _engine(base, head, identity, scratch)
    except AdapterError as fault:
        raise AdapterError(f"the base revision {masked(base)}: {fault}") from fault
    if engine is None:
        return None
    # It is only asked whether a scenario conforms, so its known defects play no part.
    members = {"profile": evolve(engine.profile, known=()), "__module__": engine.__module__}
    plain = type(engine.__name__, (engine,), members)
    return Target(masked(base), held_to(plain, own_rules(head.profile)))


def _engine(base: str, head: Target, identity: Identity, scratch: Path) -> type[Engine] | None:
    if ":" in base:  # No git ref has a colon.
        return guarded(find_engine(base, identity.start, identity.python))
    if _git(identity.start, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}"):
        return _at_revision(base, head, identity, scratch)
    if shutil.which(base) or Path(base, "bin", "python").exists():
        return find_engine(identity.name, identity.start, base)
    raise InputError(
        f"the base {base!r} is neither an interpreter nor a commit of the repository around "
        f"{identity.start}. In CI, has the checkout fetched it?"
    )


def _at_revision(ref: str, head: Target, identity: Identity, scratch: Path) -> type[Engine] | None:
    root = Path(_git(identity.start, "rev-parse", "--show-toplevel")).resolve()
    copy = _export(root, ref, scratch)

    def moved(path: str | Path) -> Path:
        """Into the copy. What git does not track, such as a virtual environment, stays."""
        real = Path(path).resolve()
        there = copy / real.relative_to(root) if real.is_relative_to(root) else real
        return there if there.exists() else real

    if (file := identity.file) is None and identity.python is None:
        raise InputError(
            f"{head.name} is a command, which cannot be built from a git ref. Build it, and give "
            "--stepcheck-base=exec:COMMAND"
        )
    is_ours = file and file.is_relative_to(root) and not _git(root, "check-ignore", str(file))
    if file and is_ours and moved(file) == file:
        return None
    name = identity.name
    if file and name.rpartition(":")[0].endswith(".py"):
        name = f"{moved(file)}:{name.rpartition(':')[2]}"
    # An editable install may be found by a hook, and not through the path.
    homes = [Path(origin.path).resolve().parent for origin in head.origins]
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep) if identity.python else sys.path
    path = [*(str(each) for each in homes if moved(each) != each), *filter(None, inherited)]
    return python_engine(
        identity.python or sys.executable,
        name,
        moved(identity.start),
        [str(moved(each)) for each in path],
        moved(Path.cwd()),
    )


def _export(root: Path, ref: str, scratch: Path) -> Path:
    """Through an index of our own, so that nothing in the repository is touched."""
    copy, index = scratch.resolve() / "tree", {"GIT_INDEX_FILE": str(scratch.resolve() / "index")}
    scratch.mkdir(parents=True, exist_ok=True)
    _git(root, "read-tree", ref, **index)
    _git(root, "checkout-index", "--all", "--force", f"--prefix={copy}/", **index)
    if not copy.is_dir():
        raise InputError(f"git could not check out the files of {ref}")
    return copy


def _git(folder: Path, *arguments: str, **environment: str) -> str:
    """What it prints, which is nothing if it fails."""
    if not shutil.which("git"):
        return ""
    done = subprocess.run(
        ["git", *arguments],
        cwd=folder,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    return "" if done.returncode else done.stdout.strip()
