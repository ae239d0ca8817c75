"""One whole run of the suite, from the smoke test to the shrunk failures.

1. Build the engine once, so that a broken adapter is one set-up error and not a thousand failures.
2. Play some scenarios twice, to learn whether a seed makes the run repeatable.
3. Replay each known failure. Only one that still fails may excuse anything.
4. Run every search, and shrink what they found.
5. If asked to, write the failures into the baseline.

Every xdist worker runs this same function. `SharedJobs` sees to it that each part is done once.
"""

import time
from functools import partial
from pathlib import Path

from attrs import define, field

from stepcheck.engines.target import Target
from stepcheck.failures import baseline as baselines
from stepcheck.failures.baseline import Baseline, Entry
from stepcheck.failures.findings import Finding, Symptom
from stepcheck.failures.known import has_symptom, is_built_in, scenario_of
from stepcheck.files.errors import InputError
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.search.accept import accept
from stepcheck.search.budget import Searches, Worker
from stepcheck.search.corpus import Stored, stored_for
from stepcheck.search.determinism import find_divergence, in_a_new_interpreter
from stepcheck.search.harness import Harness
from stepcheck.search.job import Listener
from stepcheck.search.reproducer import Reducer, explained
from stepcheck.search.results import Results, scenario_name
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck.search.survey import survey
from stepcheck.search.totals import Totals
from stepcheck_spec.profile import Known

_TRIES_IF_ERRATIC = 30

Shown = list[tuple[Known, Finding | None]]
"""Each known failure, and how its scenario fails now, if it does."""


@define
class _Saver(Listener):
    """Writes each failure as it is found, so that an interrupted run loses none."""

    folder: Path
    _symptoms: list[Symptom] = field(factory=list)

    def found(self, finding: Finding) -> None:
        symptom = finding.symptom
        if symptom not in self._symptoms:
            self._symptoms.append(symptom)
        index = [each for each in self._symptoms if each.rule == symptom.rule].index(symptom)
        scenario_file.save(self.folder / scenario_name(symptom.rule, index), finding.scenario)


def run_suite(
    target: Target, settings: Settings, shared: SharedJobs, worker: Worker, progress: Listener
) -> Results:
    baseline = shared.once("baseline", partial(_load_baseline, target, settings))
    stored = shared.once("stored", partial(stored_for, target, settings, baseline))
    accepting = settings.accept is not None
    with Sandbox(target.engine, model=settings.model) as sandbox:
        shared.once("smoke-test", Harness(target, sandbox).smoke_test)

        def twin() -> Target:
            gating = accepting or baseline is not None
            return in_a_new_interpreter(target, settings.python) if gating else target

        divergence = shared.once("twice", lambda: find_divergence(target, sandbox, twin()))
        if divergence:  # What conformed once may only have been lucky.
            stored = Stored([*stored.scenarios, *stored.passing], [], stored.skipped)

        entries = [*target.profile.known, *(baseline.entries if baseline else ())]
        known = _replay_all(
            target, sandbox, entries, shared, _TRIES_IF_ERRATIC if divergence else 1
        )
        harness = Harness(target, sandbox, [entry for entry, finding in known if finding])

        started, listeners = shared.once("start", time.time), (_Saver(settings.folder), progress)
        searches = Searches(harness, settings, started, listeners, worker, stored)
        totals = Totals()
        for part in shared.share(dict(searches.jobs())):
            totals.add(part)

        reducer = Reducer(harness, sandbox)
        _shrink_all(reducer, totals, shared)
        if accepting:
            kept = [each for entry, each in known if each and isinstance(entry, Entry)]
            totals = shared.once("surroundings", partial(survey, reducer, totals, kept))
    if settings.model and not (totals.compared or totals.findings):
        raise InputError(
            "the real model could compare no row: each came after a waived or known failure"
        )
    if accepting:
        baseline, known = _accept(target, settings, shared, known, totals)
    totals.samples.clear()
    return Results(target.name, target.profile, totals, known, baseline, divergence, stored.skipped)


def _load_baseline(target: Target, settings: Settings) -> Baseline | None:
    baseline = baselines.load(settings.baseline_folder(target.name))
    if baseline is None and settings.baseline and settings.accept is None:
        raise InputError(f"there is no {settings.baseline / baselines.INDEX}")
    return baseline


def _replay_all(
    target: Target, sandbox: Sandbox, entries: list[Known], shared: SharedJobs, tries: int
) -> Shown:
    """A built-in entry whose defect no longer shows is left out: it is not the user's to remove."""

    def replay(known: Known) -> Finding | None:
        scenario = scenario_of(known, target)
        findings = (explained(target, sandbox, scenario) for _ in range(tries) if scenario)
        return next(
            (each for each in findings if each and has_symptom(known, each.violation)), None
        )

    pairs = zip(entries, shared.once("known", lambda: list(map(replay, entries))), strict=True)
    return [(entry, finding) for entry, finding in pairs if finding or not is_built_in(entry)]


def _shrink_all(reducer: Reducer, totals: Totals, shared: SharedJobs) -> None:
    jobs = {
        f"shrink-{index}": partial(reducer.reproducer, totals.findings[symptom])
        for index, symptom in enumerate(sorted(totals.findings))
    }
    for finding in shared.share(jobs):
        totals.findings.replace(finding)


def _accept(
    target: Target, settings: Settings, shared: SharedJobs, known: Shown, totals: Totals
) -> tuple[Baseline, Shown]:
    """The new failures become known ones, and the entries that no longer fail are dropped."""
    known = [(entry, finding) for entry, finding in known if finding or type(entry) is not Entry]
    kept = [entry for entry, _ in known if isinstance(entry, Entry)]
    folder, reason = settings.baseline_folder(target.name), settings.accept or ""
    baseline, added = shared.once(
        "accept", partial(accept, folder, kept, reason, target.profile, totals)
    )
    for symptom, finding in list(totals.findings.items()):
        if not is_mismatch(finding.violation):
            totals.findings.drop(symptom)
    return baseline, [*known, *added]
