"""`stepcheck replay`: one scenario, and the story of the rule that it breaks."""

import sys
from pathlib import Path

import click

from stepcheck.cli.options import engine_options, record_option
from stepcheck.engines.target import Target
from stepcheck.explain import story
from stepcheck.files.errors import InputError, printable
from stepcheck.files.io import check_outputs
from stepcheck.recording.lines import Header
from stepcheck.recording.writing import Encoder, recording
from stepcheck.run import real_model
from stepcheck.run.caveats import broken_but_waived
from stepcheck.run.sandbox import Sandbox
from stepcheck.scenarios import scenario_file
from stepcheck_spec.rules.base import count


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@engine_options
@click.option("--model", is_flag=True, help="Also check the logits of a tiny real model.")
@record_option
def replay(file: Path, engine: str, python: str | None, model: bool, record: Path | None) -> None:
    """Play the scenario in FILE, and explain the first rule that it breaks."""
    scenario = scenario_file.load(file)
    check_outputs([record], file)
    target = Target.named(engine, Path.cwd(), python)
    if objection := target.objection(scenario):
        raise InputError(f"{engine} cannot take {file} as it is: {objection}")
    with Sandbox(target.engine, show_output=True, model=model) as sandbox:
        outcome, events = sandbox.trace(scenario)
    if record:
        largest = target.largest_request(scenario.config)
        with recording(
            record, Header.of(engine, scenario.config, largest, target.profile)
        ) as write:
            write(b"".join(map(Encoder().line, events)))
    if outcome.violation:
        click.echo(story.tell(outcome.violation, scenario.config, events))
        sys.exit(1)
    size = f"{count(len(scenario.requests), 'request')}, {count(outcome.steps, 'step')}"
    click.echo(printable(f"{engine} conforms: {size}.{broken_but_waived(outcome.waived)}"))
    if model:
        click.echo(real_model.describe(outcome.compared, outcome.uncompared))
