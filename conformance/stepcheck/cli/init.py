"""`stepcheck init`: from nothing to a passing run, in the user's own repository."""

from importlib.util import find_spec
from pathlib import Path

import click

from stepcheck.cli.install_source import installed_source
from stepcheck.cli.scaffold import TEMPLATES, scaffold
from stepcheck.files.errors import InputError


@click.command()
@click.argument("name")
@click.option(
    "--template",
    type=click.Choice(list(TEMPLATES)),
    default="minimal",
    help="Start from a small whole engine (the default), or from a scheduler or a KV connector "
    "inside vLLM.",
)
def init(name: str, template: str) -> None:
    """Write an engine called NAME, its tests and its CI workflow, in the current folder."""
    root, source = Path.cwd(), installed_source()
    try:
        adapter, *others, workflow = scaffold(root, name, template, source)
    except OSError as error:
        cause = f"{error.filename or root}: {error.strerror}"
        raise InputError(f"nothing was written: {cause}") from error
    for path in (adapter, *others, workflow):
        click.echo(f"Wrote {path}")
    click.echo(f"Added {name} to pyproject.toml\n")
    if source:
        click.echo(f"The workflow installs {source}, which must need no login.")
    else:
        click.echo(f"The workflow fails until you set STEPCHECK_SOURCE in {workflow}.")
    if not (root / ".git").exists():
        click.echo("GitHub runs the workflow only if this folder is the root of the repository.")
    if template.startswith("vllm") and not find_spec("vllm"):
        click.echo("vLLM is not installed here, and the engine needs it.")
    click.echo(f'A bare `pytest` that collects conformance/ needs stepcheck_engine = "{name}".')
    click.echo(f"Edit {adapter}, and check it with:  pytest conformance --engine={name}")
