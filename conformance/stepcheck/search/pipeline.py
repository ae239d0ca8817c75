"""One whole run of the suite, from the smoke test to the shrunk failures.

1. Build the engine once, so that a broken adapter is one set-up error and not a thousand failures.
2. Play some scenarios twice, to learn whether a seed makes the run repeatable.
3. Replay each known defect. Only one that still shows may excuse anything.
4. Play what is stored: earlier runs' failures, the user's scenarios, and the baseline's.
5. Run every search, and shrink what they found.
6. If asked to, write the failures into the baseline.

Every xdist worker runs this same function. `SharedJobs` sees to it that each part is done once.
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from attrs import evolve, frozen

from stepcheck.engines.base_revision import base_target
from stepcheck.engines.target import Target
from stepcheck.failures import baseline as baselines
from stepcheck.failures.baseline import Baseline, Entry
from stepcheck.failures.findings import Finding
from stepcheck.failures.saved import SavedFailures
from stepcheck.files.errors import InputError
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.sandbox import Sandbox
from stepcheck.search import corpus, live
from stepcheck.search.accept import accept, narrowed
from stepcheck.search.budget import Searches, Worker
from stepcheck.search.comparisons import Comparisons
from stepcheck.search.corpus import Stored
from stepcheck.search.determinism import Divergence, find_divergence, in_a_new_interpreter
from stepcheck.search.excuses import Excuses
from stepcheck.search.focus import Focus
from stepcheck.search.harness import Harness
from stepcheck.search.job import Job, Listener
from stepcheck.search.reproducer import Reducer
from stepcheck.search.results import Listing, Results
from stepcheck.search.samples import Samples
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck.search.survey import survey
from stepcheck.search.totals import Totals
from stepcheck_adapters.defects import is_built_in
from stepcheck_spec.profile import Known
from stepcheck_spec.scenario import Scenario

_TRIES_IF_ERRATIC = 30
_SHARE_FOR_PLAYING_TWICE, _LEAST_SECONDS_FOR_IT = 0.1, 2
_STORED_IN_A_JOB = 100

Shown = list[tuple[Known, Finding | None]]
"""Each known defect, and how its scenario fails now, if it does."""


@frozen
class _Saver(Listener):
    """Writes each failure as it is found, so that an interrupted run loses none."""

    saved: SavedFailures

    def found(self, finding: Finding) -> None:
        self.saved.keep(finding)


def run_suite(
    target: Target, settings: Settings, shared: SharedJobs, worker: Worker, progress: Listener
) -> Results:
    accepting = settings.accept is not None
    Focus.of(settings.focus, target.profile)  # A wrong word is an error before any time is spent.
    saved = SavedFailures(target.name, settings.folder, settings.saved_failures)
    baseline = baselines.load(settings.baseline, accepting) if settings.baseline else None
    stored = shared.once("stored", partial(corpus.stored_for, target, settings, baseline, saved))
    base = _base(target, settings, shared.folder / f"base-{worker.name}")
    with (
        Sandbox(target.engine, model=settings.model) as sandbox,
        Comparisons(target, base) as other,
    ):
        shared.once("smoke-test", Harness(target, sandbox).smoke_test)
        divergence = shared.once("twice", partial(_divergence, target, sandbox, settings, baseline))
        tries = _TRIES_IF_ERRATIC if divergence else 1
        known = _replay_all(target, sandbox, baseline, shared, tries)
        protected = {} if accepting else _protected(stored, baseline, settings, known, divergence)
        excuses = Excuses(target, [entry for entry, shown in known if shown], other, protected)
        harness = Harness(target, sandbox, excuses, accepting)

        listeners, totals = (_Saver(saved), progress), Totals()
        for part in shared.share(
            worker.own(_stored_jobs(harness, listeners, stored, saved, tries))
        ):
            totals.add(part)
        searches = Searches(harness, settings, shared.once("start", time.time), listeners, worker)
        for part in shared.share(worker.own(dict(searches.jobs()))):
            totals.add(part)

        reducer = Reducer(harness, sandbox)
        _shrink_all(reducer, totals, shared, saved)
        if accepting:
            old = [(entry, shown) for entry, shown in known if shown and isinstance(entry, Entry)]
            totals = shared.once("surroundings", partial(survey, reducer, totals, old))
    if settings.model and not (totals.compared or totals.findings):
        raise InputError(
            "the real model could compare no row: each came after a waived or known failure"
        )
    if accepting:
        known = [(entry, shown) for entry, shown in known if shown or not isinstance(entry, Entry)]
        kept = [entry for entry, _ in known if isinstance(entry, Entry)]
        write = partial(accept, target, settings, stored, kept, totals, divergence is None)
        baseline, added = shared.once("accept", write)
        known += added
        _drop_the_accepted(totals)
    return Results(
        target.name,
        target.profile,
        evolve(totals, samples=Samples()),
        target.origins,
        [Listing.of(*each) for each in known],
        baseline,
        narrowed(target, baseline) if baseline else (),
        base.origins if base else None,
        divergence,
        stored.skipped,
    )


def _base(target: Target, settings: Settings, scratch: Path) -> Target | None:
    """A run that accepts is about to make its failures known, whenever they came."""
    if settings.base and settings.identity and settings.accept is None:
        return base_target(settings.base, target, settings.identity, scratch)
    return None


def _divergence(
    target: Target, sandbox: Sandbox, settings: Settings, baseline: Baseline | None
) -> Divergence | None:
    gating, identity = settings.accept is not None or baseline is not None, settings.identity
    twin = in_a_new_interpreter(target, identity) if gating and identity else target
    seconds = (settings.seconds or math.inf) * _SHARE_FOR_PLAYING_TWICE
    return find_divergence(target, sandbox, twin, max(seconds, _LEAST_SECONDS_FOR_IT))


def _replay_all(
    target: Target, sandbox: Sandbox, baseline: Baseline | None, shared: SharedJobs, tries: int
) -> Shown:
    """A built-in entry whose defect no longer shows is left out: it is not the user's to remove."""
    listed = [*target.profile.known, *(baseline.entries if baseline else ())]
    entries = live.for_this_release(target, listed)
    jobs = {
        f"known-{index}": partial(live.shown, target, sandbox, entry, tries)
        for index, entry in enumerate(entries)
    }
    pairs = zip(entries, shared.share(jobs), strict=True)
    return [(entry, finding) for entry, finding in pairs if finding or not is_built_in(entry)]


def _protected(
    stored: Stored,
    baseline: Baseline | None,
    settings: Settings,
    known: Shown,
    divergence: Divergence | None,
) -> dict[str, str]:
    if baseline and divergence and not baseline.deterministic:
        # It was erratic then too, so what conformed once may only have been lucky.
        baseline, stored = evolve(baseline, digests=frozenset()), evolve(stored, passing=[])
    named = [finding.scenario for _, finding in known if finding]
    return corpus.protected(stored, baseline, settings, named)


def _stored_jobs(
    harness: Harness,
    listeners: Sequence[Listener],
    stored: Stored,
    saved: SavedFailures,
    tries: int,
) -> dict[str, Callable[[], Totals]]:
    def play_the_saved() -> Totals:
        job = Job(harness, None, listeners)
        for path, scenario in stored.saved.items():
            if not any(job.play(scenario).outcome.violation for _ in range(tries)):
                saved.forget(path)
        return job.totals

    def play(scenarios: Sequence[Scenario]) -> Totals:
        job = Job(harness, None, listeners)
        for scenario in scenarios:
            job.play(scenario)
        return job.totals

    others = [*stored.files.values(), *stored.passing]
    return {"saved": play_the_saved} | {
        f"stored-{at}": partial(play, others[at : at + _STORED_IN_A_JOB])
        for at in range(0, len(others), _STORED_IN_A_JOB)
    }


def _shrink_all(reducer: Reducer, totals: Totals, shared: SharedJobs, saved: SavedFailures) -> None:
    def reduce(finding: Finding) -> Finding:
        smallest = reducer.reproducer(finding)
        return smallest if reducer.harness.accepting else reducer.diagnosed(smallest)

    jobs = {
        f"shrink-{index}": partial(reduce, totals.findings[symptom])
        for index, symptom in enumerate(sorted(totals.findings))
    }
    for finding in shared.share(jobs):
        totals.findings.replace(finding)
        saved.keep(finding)


def _drop_the_accepted(totals: Totals) -> None:
    """A mismatch with the real model cannot be accepted."""
    for symptom, finding in list(totals.findings.items()):
        if not is_mismatch(finding.violation):
            totals.findings.drop(symptom)
