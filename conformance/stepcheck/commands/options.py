"""Options that several commands share."""

from collections.abc import Callable
from typing import TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., None])


def engine_options(command: Command) -> Command:
    """Adds the parameters `engine` and `python`, which `Subject.named` takes."""
    engine = click.option(
        "--engine",
        metavar="NAME",
        required=True,
        help="A name, module:Class, file.py:Class or exec:COMMAND.",
    )
    python = click.option("--python", metavar="PATH", help="Run the adapter in this interpreter.")
    return engine(python(command))
