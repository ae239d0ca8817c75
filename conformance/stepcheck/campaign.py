"""One whole run of the suite: the smoke test, every search, then shrinking."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from attrs import frozen

from stepcheck import scenario_file
from stepcheck.board import Board
from stepcheck.errors import InputError
from stepcheck.invariants import SEARCHES
from stepcheck.lab import Allowance, Lab, Spent
from stepcheck.report import Evidence, is_applicable
from stepcheck.sandbox import Sandbox
from stepcheck.search.corpus import corpus
from stepcheck.search.dice import Dice
from stepcheck.search.generate import generate
from stepcheck.settings import Settings
from stepcheck.subject import Subject
from stepcheck.tally import Finding, Tally
from stepcheck_spec.profile import Known
from stepcheck_spec.rules import RULES

_EXPLORERS = 4
_RULES_SHARE = 0.2
"""Of the scenarios or of the time. The rest goes to the explorers."""


@frozen
class Seat:
    """This process among the xdist workers."""

    name: str = "main"
    workers: int = 1


def run_campaign(subject: Subject, settings: Settings, board: Board, seat: Seat) -> Evidence:
    def save(finding: Finding) -> None:
        scenario_file.save(settings.folder / f"{finding.violation.rule}.json", finding.scenario)

    with Sandbox(subject.engine) as sandbox:
        lab = Lab(subject, sandbox, on_finding=save)
        board.once("smoke-test", lab.smoke_test)
        known = board.once("known", lambda: [_replay(lab, each) for each in subject.profile.known])
        started = board.once("start", time.time)
        tally = Tally()
        for part in board.share(dict(_searches(lab, settings, started, seat))):
            tally.add(part)
        causes = sorted(tally.findings)
        jobs = {
            f"shrink-{at}": partial(lab.shrink, tally.findings[cause])
            for at, cause in enumerate(causes)
        }
        tally.findings = dict(zip(causes, board.share(jobs), strict=True))
    return Evidence(subject.name, subject.profile, tally, known)


def _replay(lab: Lab, known: Known) -> Finding | None:
    """The known failure as its own file shows it, or None if that no longer fails."""
    scenario = scenario_file.load(Path(known.scenario))
    if objection := lab.subject.objection(scenario):
        raise InputError(f"{lab.subject.name} cannot take {known.scenario} as it is: {objection}")
    finding = lab.explain(scenario)
    return finding if finding and finding.violation.rule == known.rule else None


def _searches(
    lab: Lab, settings: Settings, started: float, seat: Seat
) -> Iterator[tuple[str, Callable[[], Tally]]]:
    def job(
        search: Callable[[], object], allowance: Callable[[], Allowance]
    ) -> Callable[[], Tally]:
        def run() -> Tally:
            lab.tally, lab.allowance = Tally(), allowance()
            with suppress(Spent):
                search()
            return lab.tally

        return run

    seconds = settings.seconds
    rules = [rule for rule in SEARCHES if is_applicable(RULES[rule], lab.subject.profile)]
    per_rule: Callable[[], Allowance]
    if seconds is None:
        share = settings.scenarios * _RULES_SHARE / len(rules)
        rest = settings.scenarios * (1 - _RULES_SHARE)
        per_rule, per_explorer = (
            partial(Allowance, share),
            partial(Allowance, rest / _EXPLORERS),
        )
        explorers = _EXPLORERS
    else:
        share = seconds * _RULES_SHARE * seat.workers / len(rules)

        def per_rule() -> Allowance:
            return Allowance(deadline=min(time.time() + share, started + seconds))

        per_explorer = partial(Allowance, deadline=started + seconds)
        explorers = seat.workers

    if settings.corpus:
        yield "corpus", job(lambda: list(map(lab.play, corpus(lab.subject))), Allowance)
    for rule in rules:
        yield rule, job(partial(SEARCHES[rule], lab, settings.seed), per_rule)
    for index in range(explorers):
        yield (
            f"explore-{index}",
            job(partial(_explore, lab, f"{settings.seed} {index}"), per_explorer),
        )


def _explore(lab: Lab, seed: str) -> None:
    dice = Dice(seed)
    while True:
        lab.play(generate(lab.subject, dice))
