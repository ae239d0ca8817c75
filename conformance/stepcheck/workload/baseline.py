"""A baseline's figures for one workload, which a scheduler may not fall behind."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from stepcheck.files import json_file
from stepcheck.files.errors import InputError
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import require
from stepcheck.workload.figures import BETTER, Figures, spell
from stepcheck.workload.simulation import Setup
from stepcheck_spec.errors import unknown
from stepcheck_spec.plain import fields_of, read, without_defaults

FORMAT = 2
TOLERANCE = 0.05
_GATED = [name for name, direction in BETTER.items() if direction]


@frozen
class Accepted:
    setup: Mapping[str, object]
    """What the figures were measured under. Under anything else they mean nothing."""
    tolerance: float
    figures: Mapping[str, Any]
    file: str = ""
    """The workload, from the baseline's own folder. Format 1 does not say."""

    def regressions(self, figures: Figures) -> Iterator[str]:
        for name, before in self.figures.items():
            now = getattr(figures, name)
            if before is None:
                continue
            if now is None or (before - now) * BETTER[name] > self.tolerance * before:
                was = f"the baseline has {spell(name, before)}"
                yield f"{name} is {spell(name, now)}, and {was}, within {self.tolerance:.1%}"


def refuse_anothers(path: Path, workload: Path, setup: Setup) -> None:
    """Two workloads in different folders may have one name, and so one place for a baseline."""
    if not path.exists():
        return
    accepted = load(path)
    if accepted.setup.get("workload") == setup.workload.fingerprint:
        return
    other = path.parent / accepted.file
    if accepted.file and not (other.exists() and not other.samefile(workload)):
        return
    whose = os.path.relpath(other) if accepted.file else "other traffic"
    raise InputError(
        f"{path} is the baseline of {whose}. Give {workload} another name, or delete that baseline"
    )


def save(path: Path, workload: Path, setup: Setup, figures: Figures, tolerance: float) -> None:
    values = {name: getattr(figures, name) for name in _GATED}
    file = os.path.relpath(workload.resolve(), path.parent.resolve())
    stored = {"format": FORMAT, **asdict(Accepted(_describe(setup), tolerance, values, file))}
    with json_file.blaming(path):
        write_atomically(path, json.dumps(stored, indent=2) + "\n")


def load(path: Path) -> Accepted:
    if not path.exists():
        raise InputError(f"there is no baseline at {path}; --accept writes one")
    with json_file.blaming(path):
        data = json_file.body(json_file.parse(json_file.read(path)), "a baseline", FORMAT)
        accepted = read(Accepted, data)
        require(accepted.tolerance >= 0, "the tolerance is a number, such as 0.05")
        require(bool(accepted.figures), "it has no figure")
        for name, value in accepted.figures.items():
            require(name in _GATED, unknown("figure", name, _GATED))
            require(value is None or _is_amount(value), f"{name} must be a number")
    return accepted


def load_for(path: Path, setup: Setup) -> Accepted:
    accepted, now = load(path), _describe(setup)
    for key in {**accepted.setup, **now}:
        if accepted.setup.get(key) != now.get(key):
            raise InputError(
                f"{path} was accepted with {key} {accepted.setup.get(key)!r:.80}, and this run has "
                f"{now.get(key)!r:.80}; --accept replaces it"
            )
    return accepted


def _describe(setup: Setup) -> dict[str, Any]:
    traffic = {"workload": setup.workload.fingerprint, "concurrency": setup.concurrency}
    # A later feature's key is there only while it is used, so that older baselines still compare.
    config: dict[str, Any] = fields_of(setup.config) | without_defaults(setup.config)
    return traffic | config | asdict(setup.cost)


def _is_amount(value: object) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e300  # type: ignore[operator]
