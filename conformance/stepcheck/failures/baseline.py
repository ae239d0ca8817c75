"""A baseline: a folder in the user's repository that says what a run is expected to show."""

import json
from hashlib import blake2b
from pathlib import Path
from textwrap import fill

from attrs import asdict, evolve, field, frozen

from stepcheck.failures.findings import Symptom
from stepcheck.failures.traits import OPTION, WORDS
from stepcheck.files import json_file
from stepcheck.files.errors import InputError
from stepcheck.files.io import write_atomically
from stepcheck.files.json_file import require
from stepcheck.scenarios import scenario_file
from stepcheck_spec.errors import unknown
from stepcheck_spec.plain import read, without_defaults
from stepcheck_spec.profile import Known
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.catalogue import CORE
from stepcheck_spec.scenario import Scenario

FORMAT = 2
INDEX = "baseline.json"
PASSING = "passing.jsonl"
DIGESTS = "passing.txt"
_DIGEST_BYTES = 5
_RESTORE = "Restore it, or write the baseline again with --stepcheck-accept=REASON"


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
    """Scenarios that conformed. They are played in every run, and nothing excuses them."""
    digests: frozenset[str] = frozenset()
    """Of all the others that conformed. Nothing excuses one of these if a search makes it again."""
    unexercised: frozenset[str] = frozenset()
    """The core rules that applied, and could not have failed."""
    by_name: frozenset[str] = frozenset()
    """The user's scenario files that failed, and so may be excused."""
    largest_request: int = 0
    """The most that fitted under any config in `passing`."""
    deterministic: bool = False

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
    unexercised: tuple[str, ...] | None = None
    known: tuple[_StoredEntry, ...] = ()
    by_name: tuple[str, ...] = ()
    passing: int = 0
    largest_request: int = 0
    deterministic: bool = False


def digest(scenario: Scenario) -> str:
    text = json.dumps(without_defaults(evolve(scenario, note="")), sort_keys=True)
    return blake2b(text.encode(), digest_size=_DIGEST_BYTES).hexdigest()


def is_there(folder: Path) -> bool:
    """Whether a folder has any part of a baseline. One with only workloads has none."""
    return any(folder.glob("*.json")) or (folder / PASSING).exists()


def load(folder: Path, may_lack_parts: bool = False) -> Baseline | None:
    """A part that has vanished is an error, since the gate would silently be laxer without it."""
    index = folder / INDEX
    if not index.exists():
        if is_there(folder) and not may_lack_parts:
            raise InputError(f"{index} is missing. {_RESTORE}")
        return None
    with json_file.blaming(index):
        data = json_file.parse(json_file.read(index))
        stored = read(_Stored, json_file.body(data, "a baseline", FORMAT))
        for feature in stored.features:
            require(feature in set(Feature), unknown("feature", feature, Feature))
        entries = tuple(_entry(folder, each) for each in stored.known)
    passing = tuple(scenario_file.load_lines(folder / PASSING))
    digests = _digests(folder / DIGESTS)
    if not may_lack_parts:
        for name in (PASSING, DIGESTS) if data["format"] > 1 else (PASSING,):
            if not (folder / name).exists():
                raise InputError(f"{folder / name} is missing. {_RESTORE}")
        if len(passing) < stored.passing:
            lost = f"has {len(passing)} of its {stored.passing} scenarios"
            raise InputError(f"{folder / PASSING} {lost}. {_RESTORE}")
        if entries and passing and data["format"] > 1 and not digests:
            raise InputError(f"{folder / DIGESTS} is empty. {_RESTORE}")
    unexercised = stored.unexercised
    if unexercised is None:  # Format 1 says it by leaving a rule out of `checked`.
        unexercised = tuple(rule.id for rule in CORE if rule.id not in stored.checked)
    return Baseline(
        folder,
        frozenset(stored.features),
        frozenset(stored.checked),
        entries,
        passing,
        digests,
        frozenset(unexercised),
        frozenset(stored.by_name),
        stored.largest_request,
        stored.deterministic,
    )


def save(baseline: Baseline) -> None:
    """The entries' scenarios must be there already: the index is written last, and at once."""
    stored = _Stored(
        features=tuple(sorted(baseline.features)),
        checked=tuple(sorted(baseline.checked)),
        unexercised=tuple(sorted(baseline.unexercised)),
        known=tuple(map(_stored, baseline.entries)),
        by_name=tuple(sorted(baseline.by_name)),
        passing=len(baseline.passing),
        largest_request=baseline.largest_request,
        deterministic=baseline.deterministic,
    )
    scenario_file.save_lines(baseline.folder / PASSING, baseline.passing)
    write_atomically(baseline.folder / DIGESTS, fill(" ".join(sorted(baseline.digests))) + "\n")
    text = json.dumps({"format": FORMAT, **asdict(stored)}, indent=2, ensure_ascii=False)
    write_atomically(baseline.index, text + "\n")


def _digests(path: Path) -> frozenset[str]:
    with json_file.blaming(path):
        return frozenset(json_file.read(path).decode("utf-8-sig").split() if path.exists() else ())


def _stored(entry: Entry) -> _StoredEntry:
    name, symptom = Path(entry.scenario).name, entry.symptom
    needs = tuple(sorted(entry.needs))
    return _StoredEntry(entry.rule, entry.reason, name, symptom.clause, symptom.place, needs)


def _entry(folder: Path, stored: _StoredEntry) -> Entry:
    require(bool(stored.reason.strip()), f"the entry for {stored.scenario} needs a reason")
    require(Path(stored.scenario).name == stored.scenario, f"{stored.scenario} is not beside it")
    for word in stored.needs:
        require(word in WORDS or word.startswith(OPTION), unknown("trait", word, WORDS))
    symptom = Symptom(stored.rule, stored.clause, stored.place)
    needs = frozenset(stored.needs)
    return Entry(stored.rule, stored.reason, folder / stored.scenario, symptom=symptom, needs=needs)
