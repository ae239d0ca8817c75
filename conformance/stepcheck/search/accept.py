"""Writes a run's failures into the baseline, each with the evidence that keeps its entry narrow."""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from pathlib import Path
from zlib import crc32

from attrs import evolve

from stepcheck.failures.baseline import Baseline, Entry, save
from stepcheck.failures.findings import Finding
from stepcheck.generators.shrink import size
from stepcheck.run.real_model import is_mismatch
from stepcheck.scenarios import scenario_file
from stepcheck.search.totals import Sample, Totals
from stepcheck_spec.profile import Profile
from stepcheck_spec.rules.catalogue import applicable
from stepcheck_spec.scenario import Scenario

_NEAR_MISSES_PER_TRAIT = 5
_FEW = 4


def accept(
    folder: Path, kept: Sequence[Entry], reason: str, profile: Profile, totals: Totals
) -> tuple[Baseline, list[tuple[Entry, Finding]]]:
    """Returns the baseline as saved, and the entries that are new in it."""
    added = [
        (
            _entry(
                folder, reason, finding, totals.findings.common_traits[symptom] & finding.traits
            ),
            finding,
        )
        for symptom, finding in sorted(totals.findings.items())
        if not is_mismatch(finding.violation)
    ]
    entries = (*kept, *(entry for entry, _ in added))
    exercised = {rule for each in totals.samples for rule in each.exercised}
    exercised |= {entry.rule for entry in entries}
    checked = frozenset(rule.id for rule in applicable(profile)) & exercised - {*profile.waivers}
    samples = sorted(totals.samples, key=_shuffled)
    passing = [*_exercisers(checked, samples)]
    passing += [each for entry in entries for each in _near_misses(entry, samples)]
    baseline = Baseline(folder, profile.features, checked, entries, (*dict.fromkeys(passing),))
    save(baseline)
    return baseline, added


def _shuffled(sample: Sample) -> tuple[bool, int]:
    """A varied order, small ones first, that is the same in whatever order they were played."""
    text = scenario_file.dumps(evolve(sample.scenario, note=""))
    return len(sample.scenario.requests) > _FEW, crc32(text.encode())


def _entry(folder: Path, reason: str, finding: Finding, needs: frozenset[str]) -> Entry:
    rule = finding.violation.rule
    paths = (folder / f"{rule}-{serial}.json" for serial in count(1))
    path = next(path for path in paths if not path.exists() or _holds(path, finding.scenario))
    scenario_file.save(path, evolve(finding.scenario, note=finding.violation.message))
    return Entry(rule, reason, path, symptom=finding.symptom, needs=needs)


def _holds(path: Path, scenario: Scenario) -> bool:
    return scenario_file.load(path) == scenario


def _exercisers(rules: frozenset[str], samples: Sequence[Sample]) -> Iterator[Scenario]:
    """With one of these for each rule, being exercised does not depend on the luck of a seed."""
    for rule in sorted(rules):
        if scenarios := [each.scenario for each in samples if rule in each.exercised]:
            yield min(scenarios, key=size)


def _near_misses(entry: Entry, samples: Sequence[Sample]) -> Iterator[Scenario]:
    """Scenarios that conform, though the entry would excuse them. A second bug breaks these."""
    near = [each for each in samples if entry.needs <= each.traits]
    for trait in sorted({trait for each in near for trait in each.traits}):
        scenarios = dict.fromkeys(each.scenario for each in near if trait in each.traits)
        yield from islice(scenarios, _NEAR_MISSES_PER_TRAIT)
