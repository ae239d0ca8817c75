"""Stored scenarios, played before any search: built-in ones, and those that a timed run kept."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from stepcheck import scenario_file
from stepcheck.errors import InputError
from stepcheck.files import write_atomically
from stepcheck.subject import Subject
from stepcheck_adapters import defects
from stepcheck_spec.scenario import Scenario

FOLDER = Path(__file__).parent.parent / "corpus"
_MOST_KEPT = 2000


def built_in_files() -> list[Path]:
    """Each has broken a real engine, or a faulty one made for the purpose."""
    return [path for folder in (defects.FOLDER, FOLDER) for path in sorted(folder.glob("*.json"))]


def built_in(subject: Subject) -> Iterator[Scenario]:
    return _adapted(subject, map(scenario_file.load, built_in_files()))


def kept(subject: Subject, path: Path) -> Iterator[Scenario]:
    try:
        lines = path.read_bytes().splitlines() if path.exists() else []
        scenarios = (scenario_file.from_json(json.loads(line)) for line in lines if line.strip())
        yield from _adapted(subject, scenarios)
    except ValueError as error:
        raise InputError(f"{path}: {error}; delete the file to start afresh") from error


def keep(path: Path, scenarios: Iterable[Scenario]) -> None:
    lines = (json.dumps(scenario_file.to_json(each)) for each in islice(scenarios, _MOST_KEPT))
    write_atomically(path, "".join(f"{line}\n" for line in lines))


def _adapted(subject: Subject, scenarios: Iterable[Scenario]) -> Iterator[Scenario]:
    """Each passes through `fit`, and is skipped if it needs a feature that is not declared."""
    return (subject.adapt(scenario) for scenario in scenarios if not subject.lacks(scenario))
