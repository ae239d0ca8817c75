"""Writes a run's failures into the baseline, with the evidence that keeps its entries narrow."""

from collections.abc import Sequence
from itertools import count
from pathlib import Path

from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.failures.baseline import Baseline, Entry, digest, save
from stepcheck.failures.findings import Finding
from stepcheck.run.real_model import is_mismatch
from stepcheck.scenarios import scenario_file
from stepcheck.scenarios.differences import config_changes
from stepcheck.search.corpus import Stored, name_of
from stepcheck.search.needs import needs_of
from stepcheck.search.settings import Settings
from stepcheck.search.totals import Totals
from stepcheck_spec.rules.catalogue import CORE, applicable
from stepcheck_spec.scenario import Scenario


def accept(
    target: Target,
    settings: Settings,
    stored: Stored,
    kept: Sequence[Entry],
    totals: Totals,
    deterministic: bool,
) -> tuple[Baseline, list[tuple[Entry, Finding]]]:
    """Returns the baseline as saved, and the entries that are new in it."""
    folder, reason, samples = settings.baseline, settings.accept, totals.samples
    assert folder and reason
    added = [
        (_entry(folder, reason, finding, needs_of(symptom, totals)), finding)
        for symptom, finding in sorted(totals.findings.items())
        if not is_mismatch(finding.violation)
    ]
    entries, profile = (*kept, *(entry for entry, _ in added)), target.profile
    judged = {rule.id for rule in applicable(profile)} - {*profile.waivers}
    # A later run, on any seed, must be sure to exercise each rule that counts as checked.
    exercised = {rule for each in samples.kept for rule in each.exercised}
    exercised |= {entry.rule for entry in entries}
    passing = samples.to_store(entries, has_excuses=bool(entries or profile.known))
    of_entries = {Path(entry.scenario) for entry in entries}
    baseline = Baseline(
        folder,
        features=profile.features,
        checked=frozenset(judged & exercised),
        entries=entries,
        passing=tuple(passing),
        digests=frozenset(samples.digests - samples.failing if entries or profile.known else ()),
        unexercised=frozenset(judged & {rule.id for rule in CORE} - {*totals.exercised}),
        by_name=frozenset(
            name_of(path, settings)
            for path, scenario in stored.files.items()
            if digest(scenario) in samples.failing and path not in of_entries
        ),
        largest_request=largest_request(target, passing),
        deterministic=deterministic,
    )
    save(baseline)
    return baseline, added


def largest_request(target: Target, scenarios: Sequence[Scenario]) -> int:
    return max((target.largest_request(target.fit(each.config)) for each in scenarios), default=0)


def narrowed(target: Target, baseline: Baseline) -> list[str]:
    """How the adapter now refuses what it took when the baseline was written."""
    changes: dict[str, str] = {}
    for scenario in baseline.passing:
        before, after = scenario.config, target.fit(scenario.config)
        options = {name: after.options[name] for name in before.options if name in after.options}
        for change in config_changes(before, evolve(after, options=options)):
            changes.setdefault(change.partition(" from ")[0], change)
    if (largest := largest_request(target, baseline.passing)) < baseline.largest_request:
        changes[""] = f"largest_request from {baseline.largest_request} to {largest}"
    return list(changes.values())


def _entry(folder: Path, reason: str, finding: Finding, needs: frozenset[str]) -> Entry:
    rule = finding.violation.rule
    paths = (folder / f"{rule}-{serial}.json" for serial in count(1))
    path = next(path for path in paths if not path.exists() or _holds(path, finding.scenario))
    scenario_file.save(path, evolve(finding.scenario, note=finding.violation.message))
    return Entry(rule, reason, path, symptom=finding.symptom, needs=needs)


def _holds(path: Path, scenario: Scenario) -> bool:
    return scenario_file.load(path) == scenario
