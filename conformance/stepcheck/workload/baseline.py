"""The file that has the accepted figures for one workload, and what they were taken under."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from attrs import asdict, frozen

from stepcheck.files import json_file
from stepcheck.files.errors import InputError
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import require
from stepcheck.workload.figures import BETTER, Figures
from stepcheck.workload.simulation import Setup
from stepcheck_spec.errors import unknown
from stepcheck_spec.plain import fields_of, read, without_defaults

FORMAT = 3
TOLERANCE = 0.05
TRAFFIC = "workload", "sharing"
"""The keys of a setup that are fingerprints. Formats 1 and 2 have only the first."""
_GATED = [name for name, direction in BETTER.items() if direction]


@frozen(kw_only=True)
class Accepted:
    format: int
    engine: str = ""
    """Its name, without settings. Formats 1 and 2 do not say."""
    file: str = ""
    """The workload, from the baseline's own folder. Format 1 does not say."""
    traffic: str = ""
    """In words. Formats 1 and 2 do not say."""
    setup: Mapping[str, object]
    tolerance: float
    figures: Mapping[str, Any]

    def other_traffic(self, setup: Setup) -> str | None:
        """The first of the fingerprints that differs."""
        now = describe(setup)
        known = TRAFFIC if self.format == FORMAT else TRAFFIC[:1]
        return next((key for key in known if self.setup.get(key) != now[key]), None)


def refuse_anothers(path: Path, setup: Setup) -> None:
    """Two workloads in different folders may have one name, and so one place for a baseline."""
    if not path.exists():
        return
    accepted, workload = load(path), setup.workload.path
    if not accepted.other_traffic(setup):
        return
    other = path.parent / accepted.file
    if accepted.file and not (other.exists() and not other.samefile(workload)):
        return
    whose = os.path.relpath(other) if accepted.file else "other traffic"
    raise InputError(
        f"{path} is the baseline of {whose}. Give {workload} another name, or delete that baseline"
    )


def save(path: Path, engine: str, setup: Setup, figures: Figures, tolerance: float | None) -> None:
    """Without a tolerance, it keeps that of the baseline that it replaces."""
    if tolerance is None:
        tolerance = load(path).tolerance if path.exists() else TOLERANCE
    accepted = Accepted(
        format=FORMAT,
        engine=engine,
        file=os.path.relpath(setup.workload.path.resolve(), path.parent.resolve()),
        traffic=setup.workload.describe(),
        setup=describe(setup),
        tolerance=tolerance,
        figures={name: getattr(figures, name) for name in _GATED},
    )
    with json_file.blaming(path):
        write_atomically(path, json.dumps(asdict(accepted), indent=2) + "\n")


def load(path: Path) -> Accepted:
    if not path.exists():
        raise InputError(f"there is no baseline at {path}; --accept writes one")
    with json_file.blaming(path):
        data = json_file.parse(json_file.read(path))
        json_file.body(data, "a baseline", FORMAT)
        accepted = read(Accepted, data)
        require(accepted.tolerance >= 0, "the tolerance is a number, such as 0.05")
        require(bool(accepted.figures), "it has no figure")
        for name, value in accepted.figures.items():
            require(name in _GATED, unknown("figure", name, _GATED))
            require(value is None or _is_amount(value), f"{name} must be a number")
    return accepted


def describe(setup: Setup) -> dict[str, Any]:
    fingerprints = setup.workload.fingerprint, setup.workload.sharing_fingerprint
    traffic = dict(zip(TRAFFIC, fingerprints, strict=True))
    # A later feature's key is there only while it is used, so that older baselines still compare.
    config: dict[str, Any] = fields_of(setup.config) | without_defaults(setup.config)
    return traffic | {"concurrency": setup.concurrency} | config | asdict(setup.cost)


def _is_amount(value: object) -> bool:
    return type(value) in (int, float) and 0 <= value < 1e300  # type: ignore[operator]
