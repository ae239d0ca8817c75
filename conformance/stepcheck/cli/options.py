"""Options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., None])

_PYTHON = click.option("--python", metavar="PATH", help="Run the adapter in this interpreter.")


record_option = click.option(
    "--record", metavar="OUT", type=Path, help="Also write a recording, with gzip if OUT is *.gz."
)


def finite(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    """A callback for a `FloatRange`, which lets nan and inf through."""
    if value is not None and not math.isfinite(value):
        raise click.BadParameter(f"{value} is not a finite number.")
    return value


def engine_options(command: Command) -> Command:
    """Adds the parameters `engine` and `python`, which `Target.named` takes."""
    engine = click.option(
        "--engine",
        metavar="NAME",
        required=True,
        help="A name, module:Class, file.py:Class or exec:COMMAND.",
    )
    return engine(_PYTHON(command))


def override_options(command: Command) -> Command:
    """Adds `engines` and `python`, which `Override.named` takes, and `fit`, which may be None."""
    engines = click.option(
        "--engine",
        "engines",
        metavar="NAME[@KEY=VALUE,...]",
        required=True,
        multiple=True,
        help="An engine, with config fields or options of its own. Repeat it to compare.",
    )
    fit = click.option(
        "--fit/--no-fit",
        default=None,
        help="Give each engine the nearest input that it can take. On if there are several.",
    )
    return engines(_PYTHON(fit(command)))
