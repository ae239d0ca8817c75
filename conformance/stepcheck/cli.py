"""The `stepcheck` command. Exit status: 0 conforms, 1 a rule is broken, 2 there is no verdict."""

import sys
from typing import Any

import click

from stepcheck.commands.check import check
from stepcheck.commands.explain import explain
from stepcheck.commands.generate import generate
from stepcheck.commands.init import init
from stepcheck.commands.listings import engines, rules
from stepcheck.commands.replay import replay
from stepcheck.commands.serve import serve
from stepcheck.commands.simulate import simulate
from stepcheck.errors import InputError, printable
from stepcheck_spec.errors import AdapterError


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (InputError, AdapterError) as error:
            label = "set-up error" if isinstance(error, AdapterError) else "error"
            click.echo(printable(f"{label}: {error}"), err=True)
            sys.exit(2)
        except MemoryError:
            click.echo("error: there is not enough memory for this input", err=True)
            sys.exit(2)
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=_Commands)
@click.version_option(package_name="stepcheck")
def main() -> None:
    """Check a continuous-batching scheduler. To search for failures, run the suite with pytest."""


for _command in (check, engines, explain, generate, init, replay, rules, serve, simulate):
    main.add_command(_command)
