"""One whole run of the suite: the smoke test, every search, then shrinking."""

import time
from functools import partial
from pathlib import Path

from attrs import evolve, frozen

from stepcheck import scenario_file
from stepcheck.board import Board
from stepcheck.errors import InputError
from stepcheck.known import has_symptom, is_built_in, scenario_of
from stepcheck.lab import Lab, Listener
from stepcheck.report import Evidence
from stepcheck.sandbox import Sandbox
from stepcheck.searches import Searches, Seat
from stepcheck.settings import Settings
from stepcheck.subject import Subject
from stepcheck.tally import Finding, Tally
from stepcheck_spec.profile import Known


@frozen
class _Saver(Listener):
    """Writes each failure as it is found, so that an interrupted run loses none."""

    folder: Path

    def found(self, finding: Finding) -> None:
        scenario_file.save(self.folder / f"{finding.violation.rule}.json", finding.scenario)


def run_campaign(
    subject: Subject, settings: Settings, board: Board, seat: Seat, progress: Listener
) -> Evidence:
    with Sandbox(subject.engine, model=settings.model) as sandbox:
        lab = Lab(subject, sandbox, _Saver(settings.folder), progress)
        board.once("smoke-test", lab.smoke_test)
        entries = subject.profile.known
        shown = board.once("known", lambda: [_replay(lab, each) for each in entries])
        known = [
            pair for pair in zip(entries, shown, strict=True) if pair[1] or not is_built_in(pair[0])
        ]
        lab.excuses = [entry for entry, finding in known if finding]
        started = board.once("start", time.time)
        tally = Tally()
        for part in board.share(dict(Searches(lab, settings, started, seat).jobs())):
            tally.add(part)
        causes = sorted(tally.findings)
        jobs = {
            f"shrink-{at}": partial(lab.shrink, tally.findings[cause])
            for at, cause in enumerate(causes)
        }
        tally.findings = dict(zip(causes, board.share(jobs), strict=True))
    if settings.model and not (tally.compared or tally.findings):
        raise InputError(
            "the real model could compare no row: each came after a waived or known failure"
        )
    profile = evolve(subject.profile, known=[entry for entry, _ in known])
    return Evidence(subject.name, profile, tally, [finding for _, finding in known])


def _replay(lab: Lab, known: Known) -> Finding | None:
    """The known failure as its own file shows it, or None if that no longer fails."""
    scenario = scenario_of(known, lab.subject)
    finding = lab.explain(scenario) if scenario else None
    return finding if finding and has_symptom(known, finding.violation) else None
