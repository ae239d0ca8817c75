"""One whole run of the suite: the smoke test, the known failures, every search, then shrinking."""

import time
from functools import partial
from pathlib import Path

from attrs import define, field

from stepcheck.engines.target import Target
from stepcheck.failures import baseline as baselines
from stepcheck.failures.baseline import Baseline, Entry
from stepcheck.failures.findings import Cause, Finding, Tally
from stepcheck.failures.known import has_symptom, is_built_in, scenario_of
from stepcheck.files.errors import InputError
from stepcheck.run.real_model import is_mismatch
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck.search.accept import accept
from stepcheck.search.budget import Searches, Seat
from stepcheck.search.corpus import Stored, stored_for
from stepcheck.search.determinism import find_divergence, in_a_new_interpreter
from stepcheck.search.harness import Lab, Listener
from stepcheck.search.results import Results, scenario_name
from stepcheck.search.settings import Settings
from stepcheck.search.shared_jobs import SharedJobs
from stepcheck.search.survey import survey
from stepcheck_spec.profile import Known

_TRIES_IF_ERRATIC = 30

Shown = list[tuple[Known, Finding | None]]
"""Each known failure, and how its scenario fails now, if it does."""


@define
class _Saver(Listener):
    """Writes each failure as it is found, so that an interrupted run loses none."""

    folder: Path
    _causes: list[Cause] = field(factory=list)

    def found(self, finding: Finding) -> None:
        cause = Cause.of(finding.violation)
        if cause not in self._causes:
            self._causes.append(cause)
        index = [each for each in self._causes if each.rule == cause.rule].index(cause)
        scenario_file.save(self.folder / scenario_name(cause.rule, index), finding.scenario)


def run_campaign(
    target: Target, settings: Settings, board: SharedJobs, seat: Seat, progress: Listener
) -> Results:
    baseline = board.once("baseline", partial(_load_baseline, target, settings))
    stored = board.once("stored", partial(stored_for, target, settings, baseline))
    with Sandbox(target.engine, model=settings.model) as sandbox:
        lab = Lab(target, sandbox, _Saver(settings.folder), progress)
        lab.accepting = settings.accept is not None
        board.once("smoke-test", lab.smoke_test)
        gating = lab.accepting or baseline is not None
        twin = partial(in_a_new_interpreter, target, settings.python)
        divergence = board.once(
            "twice", lambda: find_divergence(target, sandbox, twin() if gating else target)
        )
        entries = [*target.profile.known, *(baseline.entries if baseline else ())]
        known = _replay_all(lab, entries, board, tries=_TRIES_IF_ERRATIC if divergence else 1)
        lab.excuses = [entry for entry, finding in known if finding]
        if divergence:  # What conformed once may only have been lucky.
            stored = Stored([*stored.scenarios, *stored.passing], [], stored.skipped)
        started = board.once("start", time.time)
        tally = Tally()
        for part in board.share(dict(Searches(lab, settings, started, seat, stored).jobs())):
            tally.add(part)
        _shrink_all(lab, tally, board)
        if lab.accepting:
            kept = [each for entry, each in known if each and isinstance(entry, Entry)]
            tally = board.once("surroundings", partial(survey, lab, tally, kept))
    if settings.model and not (tally.compared or tally.findings):
        raise InputError(
            "the real model could compare no row: each came after a waived or known failure"
        )
    if settings.accept is not None:
        baseline, known = _accept(target, settings, board, known, tally)
    tally.samples.clear()
    return Results(target.name, target.profile, tally, known, baseline, divergence, stored.skipped)


def _load_baseline(target: Target, settings: Settings) -> Baseline | None:
    baseline = baselines.load(settings.baseline_folder(target.name))
    if baseline is None and settings.baseline and settings.accept is None:
        raise InputError(f"there is no {settings.baseline / baselines.INDEX}")
    return baseline


def _replay_all(lab: Lab, entries: list[Known], board: SharedJobs, tries: int) -> Shown:
    """A built-in entry whose defect no longer shows is left out: it is not the user's to remove."""
    findings = board.once("known", lambda: [_replay(lab, each, tries) for each in entries])
    pairs = zip(entries, findings, strict=True)
    return [(entry, finding) for entry, finding in pairs if finding or not is_built_in(entry)]


def _replay(lab: Lab, known: Known, tries: int) -> Finding | None:
    scenario = scenario_of(known, lab.target)
    findings = (lab.explain(scenario) for _ in range(tries) if scenario)
    return next((each for each in findings if each and has_symptom(known, each.violation)), None)


def _shrink_all(lab: Lab, tally: Tally, board: SharedJobs) -> None:
    causes = sorted(tally.findings)
    jobs = {
        f"shrink-{at}": partial(lab.shrink, tally.findings[cause])
        for at, cause in enumerate(causes)
    }
    tally.findings = dict(zip(causes, board.share(jobs), strict=True))


def _accept(
    target: Target, settings: Settings, board: SharedJobs, known: Shown, tally: Tally
) -> tuple[Baseline, Shown]:
    """The new failures become known ones, and the entries that no longer fail are dropped."""
    known = [(entry, finding) for entry, finding in known if finding or type(entry) is not Entry]
    kept = [entry for entry, _ in known if isinstance(entry, Entry)]
    folder, reason = settings.baseline_folder(target.name), settings.accept or ""
    baseline, added = board.once(
        "accept", partial(accept, folder, kept, reason, target.profile, tally)
    )
    tally.findings = {
        cause: finding
        for cause, finding in tally.findings.items()
        if is_mismatch(finding.violation)
    }
    return baseline, [*known, *added]
