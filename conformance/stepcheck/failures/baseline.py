"""A baseline: a folder in the user's repository that says what a run is expected to show."""

import json
from pathlib import Path

from attrs import asdict, field, frozen

from stepcheck.failures.findings import Symptom
from stepcheck.failures.traits import OPTION, WORDS
from stepcheck.files import json_file
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import require
from stepcheck.scenarios import scenario_file
from stepcheck_spec.errors import unknown
from stepcheck_spec.plain import read
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

FORMAT = 1
INDEX = "baseline.json"
PASSING = "passing.jsonl"


@frozen
class Entry(Known):
    """An accepted failure. It covers those of its symptom that have all the traits it needs."""

    symptom: Symptom = field(kw_only=True)
    needs: frozenset[str] = field(kw_only=True)


@frozen
class Baseline:
    folder: Path
    features: frozenset[str] = frozenset()
    checked: frozenset[str] = frozenset()
    """The rules that were exercised, and not waived."""
    entries: tuple[Entry, ...] = ()
    passing: tuple[Scenario, ...] = ()
    """Scenarios that conformed, and for which no entry is an excuse."""

    @property
    def index(self) -> Path:
        return self.folder / INDEX

    def scenario_files(self) -> list[Path]:
        """Those of the entries, and those that removed entries have left as regression tests."""
        return sorted(path for path in self.folder.glob("*.json") if path != self.index)


@frozen
class _StoredEntry:
    rule: str
    reason: str
    scenario: str
    clause: str
    place: str = ""
    needs: tuple[str, ...] = ()


@frozen
class _Stored:
    features: tuple[str, ...] = ()
    checked: tuple[str, ...] = ()
    known: tuple[_StoredEntry, ...] = ()


def load(folder: Path) -> Baseline | None:
    index = folder / INDEX
    if not index.exists():
        return None
    with json_file.blaming(index):
        data = json_file.body(json_file.parse(json_file.read(index)), "a baseline", FORMAT)
        stored = read(_Stored, data)
        for feature in stored.features:
            require(feature in set(Feature), unknown("feature", feature, Feature))
        entries = tuple(_entry(folder, each) for each in stored.known)
    passing = tuple(scenario_file.load_lines(folder / PASSING))
    return Baseline(folder, frozenset(stored.features), frozenset(stored.checked), entries, passing)


def save(baseline: Baseline) -> None:
    """The entries' scenarios must be there already: the index is written last, and at once."""
    known = [
        _StoredEntry(
            entry.rule,
            entry.reason,
            Path(entry.scenario).relative_to(baseline.folder).as_posix(),
            entry.symptom.clause,
            entry.symptom.place,
            tuple(sorted(entry.needs)),
        )
        for entry in baseline.entries
    ]
    stored = _Stored(tuple(sorted(baseline.features)), tuple(sorted(baseline.checked)), (*known,))
    scenario_file.save_lines(baseline.folder / PASSING, baseline.passing)
    text = json.dumps({"format": FORMAT, **asdict(stored)}, indent=2, ensure_ascii=False)
    write_atomically(baseline.index, text + "\n")


def _entry(folder: Path, stored: _StoredEntry) -> Entry:
    require(bool(stored.reason.strip()), f"the entry for {stored.scenario} needs a reason")
    require(Path(stored.scenario).name == stored.scenario, f"{stored.scenario} is not beside it")
    for word in stored.needs:
        require(word in WORDS or word.startswith(OPTION), unknown("trait", word, WORDS))
    symptom = Symptom(stored.rule, stored.clause, stored.place)
    needs = frozenset(stored.needs)
    return Entry(stored.rule, stored.reason, folder / stored.scenario, symptom=symptom, needs=needs)
