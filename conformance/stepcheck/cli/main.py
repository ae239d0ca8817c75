"""The `stepcheck` command. Exit status: 0 conforms, 1 a rule is broken, 2 there is no verdict."""

import sys
from typing import Any

import click

from stepcheck.cli.audit import audit
from stepcheck.cli.check import check
from stepcheck.cli.explain import explain
from stepcheck.cli.export import export
from stepcheck.cli.generate import generate
from stepcheck.cli.init import init
from stepcheck.cli.listings import engines, rules
from stepcheck.cli.replay import replay
from stepcheck.cli.serve import serve
from stepcheck.cli.simulate import simulate
from stepcheck.files.errors import InputError, printable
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


_COMMANDS = audit, check, engines, explain, export, generate, init, replay, rules, serve, simulate
for _command in _COMMANDS:
    main.add_command(_command)
