"""`stepcheck replay`: one scenario, and the story of the rule that it breaks."""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import click
from attrs import evolve

from stepcheck.cli.options import engine_options, record_option
from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.failures.findings import Symptom
from stepcheck.files.errors import InputError, printable
from stepcheck.files.outputs import LIFTED, LIFTED_NOTE, RECORDING, check_outputs
from stepcheck.recording.lines import Header
from stepcheck.recording.writing import Encoder, recording
from stepcheck.run import real_model
from stepcheck.run.caveats import broken_but_waived
from stepcheck.run.sandbox import Sandbox
from stepcheck.run.terms import playing_on
from stepcheck.scenarios import scenario_file
from stepcheck.search.diagnosis import BRIEFLY, diagnose
from stepcheck.search.reproducer import explained
from stepcheck_spec.rules.base import count
from stepcheck_spec.scenario import Scenario


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@engine_options
@click.option("--model", is_flag=True, help="Also check the logits of a tiny real model.")
@click.option("--play-on", is_flag=True, help="Also explain what is broken after the first rule.")
@click.option(
    "--lift",
    metavar="OUT",
    type=Path,
    help="Also name the deciding settings, and write the failure at realistic sizes to OUT.",
)
@record_option
def replay(
    file: Path,
    engine: str,
    python: str | None,
    model: bool,
    play_on: bool,
    lift: Path | None,
    record: Path | None,
) -> None:
    """Play the scenario in FILE, and explain the first rule that it breaks."""
    scenario = scenario_file.load(file)
    check_outputs([(record, RECORDING), (lift, LIFTED)], file)
    target = Target.named(engine, Path.cwd(), python)
    if objection := target.objection(scenario):
        raise InputError(f"{target.name} cannot take {file} as it is: {objection}")
    with Sandbox(target.engine, show_output=True, model=model) as sandbox:
        outcome, events = sandbox.trace(scenario)
    if record:
        largest = target.largest_request(scenario.config)
        with recording(
            record, Header.of(target.name, scenario.config, largest, target.profile)
        ) as write:
            write(b"".join(map(Encoder().line, events)))
    if outcome.violation:
        click.echo(story.tell(outcome.violation, scenario.config, events))
        if lift:
            _lift(target, scenario, Symptom.of(outcome.violation), lift)
        for later in _later_stories(target, scenario) if play_on else ():
            click.echo(f"\nPlayed on past that:\n{later}")
        sys.exit(1)
    size = f"{count(len(scenario.requests), 'request')}, {count(outcome.steps, 'step')}"
    click.echo(printable(f"{target.name} conforms: {size}.{broken_but_waived(outcome.waived)}"))
    if model:
        click.echo(real_model.describe(outcome.compared, outcome.uncompared))


def _lift(target: Target, scenario: Scenario, symptom: Symptom, out: Path) -> None:
    with Sandbox(target.engine) as sandbox:

        def fails(other: Scenario) -> bool:
            violation = sandbox.play(other, BRIEFLY, short_timeout=True).violation
            return violation is not None and Symptom.of(violation) == symptom

        diagnosis = diagnose(target, scenario, fails)
    click.echo(printable(str(diagnosis)))
    if diagnosis.lifted:
        scenario_file.save(out, evolve(diagnosis.lifted, note=LIFTED_NOTE))


def _later_stories(target: Target, scenario: Scenario) -> Iterator[str]:
    with Sandbox(target.engine) as sandbox:
        for terms, _ in playing_on(partial(sandbox.play, scenario)):
            if terms.past and (finding := explained(target, sandbox, scenario, terms.past)):
                yield finding.story
