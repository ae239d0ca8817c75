"""`stepcheck rules` and `stepcheck engines`: what there is. Neither imports an engine."""

import inspect
import textwrap
from collections.abc import Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

import click

from stepcheck.engines.project_rules import listed_rules
from stepcheck.engines.registry import BUILT_IN, Address, named_engines
from stepcheck.files.errors import InputError, printable
from stepcheck_spec.errors import unknown
from stepcheck_spec.features.catalogue import AMENDED_RULES
from stepcheck_spec.rules.base import Rule
from stepcheck_spec.rules.catalogue import POLICY, RULES
from stepcheck_spec.rules.own import Listed

_WIDTH = 100


@click.command()
@click.argument("id", required=False)
def rules(id: str | None) -> None:
    """List the rules, this project's own among them, or show the one called ID in full."""
    catalogue: dict[str, type[Rule] | Listed] = {**RULES}
    catalogue |= {rule.id: rule for rule in listed_rules(Path.cwd())}
    if id is None:
        lines = [(id, _kind(rule), _paragraphs(rule)[0]) for id, rule in catalogue.items()]
        _echo_table([("rule", "kind", "holds when"), *lines])
    elif id in catalogue:
        click.echo(printable(_in_full(catalogue[id])))
    else:
        raise InputError(unknown("rule", id, catalogue))


@click.command()
def engines() -> None:
    """List the names that --engine takes here, and where each comes from."""
    lines = [
        (name, address.origin + _availability(address), address.location)
        for name, address in named_engines(Path.cwd()).items()
    ]
    _echo_table([("engine", "from", "adapter"), *lines])


def _kind(rule: type[Rule] | Listed) -> str:
    if isinstance(rule, Listed):
        return "own"
    return "policy" if rule in POLICY else "core"


def _paragraphs(rule: type[Rule] | Listed) -> list[str]:
    text = rule.summary if isinstance(rule, Listed) else inspect.getdoc(rule) or ""
    return [" ".join(paragraph.split()) for paragraph in text.split("\n\n")]


def _in_full(rule: type[Rule] | Listed) -> str:
    parts = [] if isinstance(rule, Listed) else [rule, *AMENDED_RULES]
    clauses = [item for part in parts if part.id == rule.id for item in part.clauses.items()]
    paragraphs = [
        f"{rule.id} ({_kind(rule)})",
        *_paragraphs(rule),
        *(f"{name}: {text}" for name, text in clauses),
        f"Exercised when: {rule.exercised_when}.",
        f"It needs the feature {rule.needs}." if rule.needs else "",
    ]
    lines = (" ".join(paragraph.split()) for paragraph in paragraphs if paragraph)
    return "\n\n".join(textwrap.fill(line, _WIDTH, break_on_hyphens=False) for line in lines)


def _availability(address: Address) -> str:
    """A built-in adapter's module is named after the package that it drives."""
    if address.location not in BUILT_IN.values():
        return ""
    package = address.location.partition(":")[0].rpartition(".")[2].replace("_", "")
    spec = find_spec(package) or PathFinder.find_spec(package, [str(address.folder)])
    found = package == "reference" or (spec and spec.origin)
    return ", installed" if found else ", not installed"


def _echo_table(rows: Sequence[tuple[str, str, str]]) -> None:
    cells = [[printable(cell).replace("\n", " ") for cell in row] for row in rows]
    first, second = (max(len(row[column]) for row in cells) for column in (0, 1))
    for name, kind, text in cells:
        click.echo(f"{name:{first}}  {kind:{second}}  {text}".rstrip())
