"""Self-contained pages. A new one extends templates/base.html, and is rendered by `page`."""

from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stepcheck.explain import words
from stepcheck.explain.parting import describe_parting, find_parting
from stepcheck.explain.run import Explanation
from stepcheck.explain.timeline import lay_out
from stepcheck.files.errors import printable

_MOST_CELLS = 60_000


def page(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)


def page_part(template: str, **values: object) -> Markup:
    """For a page to hold as it is."""
    return Markup(page(template, **values))


def explanations(
    title: str, note: str, told: Sequence[Explanation], first: int, last: int | None
) -> str:
    runs = [each.run for each in told]
    parting, milestones = find_parting(runs), dict(words.milestones(runs))
    labels = words.labels(milestones)
    return page(
        "explain.html",
        title=title,
        note=note,
        sections=[
            (each, lay_out(each.run.between(first, last), _MOST_CELLS, parting)) for each in told
        ],
        parting=describe_parting(parting, runs),
        milestones=[(labels[request_id], cells) for request_id, cells in milestones.items()],
    )


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("stepcheck.explain"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment


def _visible(value: object) -> object:
    """Escaping leaves control characters, and those that reverse the direction of text."""
    if isinstance(value, str) and not isinstance(value, Markup) and not value.isprintable():
        return printable(value)
    return value
