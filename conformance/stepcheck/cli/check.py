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
    if checker.violation:
        click.echo(_story(file, recording, checker.violation))
        click.echo(printable(f"It shows at {recording.place}."))
        sys.exit(1)
    ledger = checker.ledger
    if not (ledger.step and ledger.submitted):
        raise InputError(f"{file}: there is nothing to check: it has no request or no whole step")
    size = f"{count(ledger.submitted, 'request')}, {count(ledger.step, 'step')}"
    verdict = f"{header.engine} conforms{_extent(recording, checker)}: {size}."
    click.echo(printable(verdict + caveats(outcome_of(checker), profile)))


@contextmanager
def _opened(path: Path) -> Iterator[Recording]:
    with blaming(path):
        file = open_binary(path, "rb")
    with file:
        yield Recording(path, file, listed_rules(Path.cwd()))


def _extent(recording: Recording, checker: Checker) -> str:
    if checker.over:
        return f" up to line {recording.line}, where a waived rule ends the run"
    return "" if recording.ended else f" up to line {recording.line}, where the file is cut off"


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
