"""The failures that earlier runs have found, which every run plays first until they conform.

A rare failure may show on one seed in fifty. Without these files the next run would pass, with the
reproducer lying beside its report. Each engine has a folder of its own, and a file is named after
what it holds, so that no failure replaces another.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from attrs import define, evolve, field

from stepcheck.failures.baseline import digest
from stepcheck.failures.findings import Finding, Symptom
from stepcheck.files.errors import InputError
from stepcheck.scenarios import scenario_file
from stepcheck_spec.scenario import Scenario

_NOTE = re.compile(r"(.+?) breaks [\w-]+: ", re.DOTALL)


def scenario_name(rule: str, index: int) -> str:
    """The file, in the report's folder, for one of a rule's failures."""
    return f"{rule}.{index + 1}.json" if index else f"{rule}.json"


def save_with_note(path: Path, engine: str, finding: Finding) -> None:
    """The note also tells later runs that the file is ours, and whose failure it is."""
    note = f"{engine} breaks {finding.violation.rule}: {finding.violation.message}"
    scenario_file.save(path, evolve(finding.scenario, note=note))


def failures_in(folder: Path) -> Iterator[tuple[Path, Scenario, str]]:
    """Each failure that lies beside a report, with the name of its engine."""
    for path in filter(Path.is_file, sorted(folder.glob("*.json"))):
        with suppress(InputError):
            scenario = scenario_file.load(path)
            if note := _NOTE.match(scenario.note):
                yield path, scenario, note[1]


@define
class SavedFailures:
    engine: str
    report_folder: Path
    own_folder: Path
    _written: dict[Symptom, Path | None] = field(factory=dict)
    """For each symptom of this run, the file that it has added, if any."""

    def load(self) -> dict[Path, Scenario]:
        """With those beside the report, which may be all that a nightly run has handed on."""
        beside = {
            path: scenario
            for path, scenario, engine in failures_in(self.report_folder)
            if engine == self.engine
        }
        own = sorted(self.own_folder.glob("*.json"))
        return beside | {path: scenario_file.load(path) for path in own}

    def keep(self, finding: Finding) -> None:
        """It takes the place of the larger one that this run had of the same symptom."""
        symptom = finding.symptom
        path = self.own_folder / f"{symptom.rule}-{digest(finding.scenario)}.json"
        larger = self._written.get(symptom)
        if path != larger:
            self._written[symptom] = None if path.exists() else path
            save_with_note(path, self.engine, finding)
            if larger and larger not in self._written.values():
                larger.unlink(missing_ok=True)
        index = [each for each in self._written if each.rule == symptom.rule].index(symptom)
        beside = self.report_folder / scenario_name(symptom.rule, index)
        save_with_note(beside, self.engine, finding)

    def forget(self, path: Path) -> None:
        if path.parent == self.own_folder:
            path.unlink(missing_ok=True)
