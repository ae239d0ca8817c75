"""`stepcheck serve`: a Python adapter behind the stdio protocol."""

import os
import sys
from pathlib import Path

import click

from stepcheck.cli.options import engine_options
from stepcheck.engines.remote import serving_command


@click.command()
@engine_options
def serve(engine: str, python: str | None) -> None:
    """Speak the stdio protocol for an adapter, as --engine=exec:COMMAND expects."""
    command = serving_command(python or sys.executable, engine, Path.cwd())
    os.execv(command[0], command)
