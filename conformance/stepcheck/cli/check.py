"""`stepcheck check`: a recording, through the same checker as a live run."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from stepcheck.cli.bar import bar
from stepcheck.engines.project_rules import listed_rules
from stepcheck.explain import story
from stepcheck.files.errors import InputError, printable
from stepcheck.files.io import open_binary
from stepcheck.files.json_file import blaming
from stepcheck.recording.reading import Recording
from stepcheck.run.caveats import caveats
from stepcheck.run.runner import outcome_of
from stepcheck_spec.checker import Checker
from stepcheck_spec.engine import Engine
from stepcheck_spec.events import Event, Stepped
from stepcheck_spec.rules.base import Violation, count
from stepcheck_spec.rules.batch import BatchShape


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
def check(file: Path) -> None:
    """Check the recording in FILE against every rule."""
    with _opened(file) as recording, bar(file.name, total=None) as show:
        header, profile = recording.header, recording.profile
        largest = header.largest_request or Engine.largest_request(header.config)
        checker = Checker(header.config, largest, profile)
        for event in recording:
            checker.feed(event)
            if checker.over:
                break
            if isinstance(event, Stepped):
                show(checker.ledger.step)
        # A waived rule may have ended the check, and then it matters whether the run went on.
        goes_on = checker.over and not checker.violation and next(iter(recording), None) is not None
    if checker.violation:
        click.echo(_story(file, recording, checker.violation))
        click.echo(printable(f"It shows at {recording.place}."))
        sys.exit(1)
    ledger = checker.ledger
    if not (ledger.step and ledger.submitted):
        raise InputError(f"{file}: there is nothing to check: it has no request or no whole step")
    if goes_on or not recording.ended:
        why = "a waived rule ends the check" if goes_on else "the file is cut off"
        raise InputError(
            f"{file}: no rule is broken up to line {recording.line}, where {why}. "
            "The rest went unchecked, so there is no verdict"
        )
    if BatchShape.id not in checker.exercised:
        raise InputError(f"{file}: there is nothing to check: it has no batch with a row")
    size = f"{count(ledger.submitted, 'request')}, {count(ledger.step, 'step')}"
    verdict = f"{header.engine} conforms: {size}."
    click.echo(printable(verdict + caveats(outcome_of(checker), profile)))


@contextmanager
def _opened(path: Path) -> Iterator[Recording]:
    with blaming(path):
        file = open_binary(path)
    with file:
        yield Recording(path, file, listed_rules(Path.cwd()))


def _story(path: Path, read: Recording, violation: Violation) -> str:
    """No events were kept, so this reads them again. A pipe cannot be, and gets no history."""
    config = read.header.config
    if not path.is_file():
        return story.tell(violation, config, ())
    with _opened(path) as again:
        return story.tell_in_one_pass(violation, config, _until(again, read.line), read.submitted)


def _until(recording: Recording, line: int) -> Iterator[Event]:
    for event in recording:
        yield event
        if recording.line >= line:
            return
