"""One whole run of the suite: the smoke test, every search, then shrinking."""

import time
from functools import partial
from pathlib import Path

from attrs import frozen

from stepcheck import scenario_file
from stepcheck.board import Board
from stepcheck.errors import InputError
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
        known = board.once("known", lambda: [_replay(lab, each) for each in subject.profile.known])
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
    return Evidence(subject.name, subject.profile, tally, known)


def _replay(lab: Lab, known: Known) -> Finding | None:
    """The known failure as its own file shows it, or None if that no longer fails."""
    scenario = scenario_file.load(Path(known.scenario))
    if objection := lab.subject.objection(scenario):
        raise InputError(f"{lab.subject.name} cannot take {known.scenario} as it is: {objection}")
    finding = lab.explain(scenario)
    return finding if finding and finding.violation.rule == known.rule else None
