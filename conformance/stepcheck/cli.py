"""The `stepcheck` command. Exit status: 0 conforms, 1 a rule is broken, 2 there is no verdict."""

import sys
from pathlib import Path
from typing import Any

import click

from stepcheck import real_model, scenario_file, story
from stepcheck.commands.generate import generate
from stepcheck.errors import InputError, printable
from stepcheck.sandbox import Sandbox
from stepcheck.subject import Subject
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.rules.base import count


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, AdapterError) as error:
            label = "set-up error" if isinstance(error, AdapterError) else "error"
            click.echo(printable(f"{label}: {error}"), err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=_Commands)
@click.version_option(package_name="stepcheck")
def main() -> None:
    """Check a continuous-batching scheduler. To search for failures, run the suite with pytest."""


@main.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--engine", required=True, help="A name, module:Class or file.py:Class.")
@click.option("--model", is_flag=True, help="Also check the logits of a tiny real model.")
def replay(file: Path, engine: str, model: bool) -> None:
    """Play the scenario in FILE, and explain the first rule that it breaks."""
    scenario = scenario_file.load(file)
    subject = Subject.named(engine, Path.cwd())
    if objection := subject.objection(scenario):
        raise InputError(f"{engine} cannot take {file} as it is: {objection}")
    with Sandbox(subject.engine, show_output=True, model=model) as sandbox:
        outcome, events = sandbox.trace(scenario)
    if outcome.violation:
        click.echo(story.tell(outcome.violation, scenario.config, events))
        sys.exit(1)
    size = f"{count(len(scenario.requests), 'request')}, {count(outcome.steps, 'step')}"
    waived = f" Broken but waived: {', '.join(sorted(outcome.waived))}." if outcome.waived else ""
    click.echo(printable(f"{engine} conforms: {size}.{waived}"))
    if model:
        click.echo(real_model.describe(outcome.compared, outcome.uncompared))


main.add_command(generate)
