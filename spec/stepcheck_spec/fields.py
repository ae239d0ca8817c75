"""What a record's field says about itself: which feature it belongs to, and whether it is a step.

Much of the suite has to treat a feature's fields alike. It must tell which features a scenario
uses, switch one off while shrinking, keep its keys from an engine that has never heard of it, and
move everything that happens after step 7 to step 5. None of that code lists fields. It reads the
marks that are defined here, so a new field is handled everywhere as soon as it is declared:

    aborts: int | None = field(default=None, metadata=belongs_to(Feature.ABORT) | HOLDS_STEPS)

A field that belongs to a feature is *off* at its default.
"""

from functools import cache
from typing import Any, NamedTuple

import attrs

_FEATURE, _STEPS = "feature", "steps"

HOLDS_STEPS: dict[str, Any] = {_STEPS: True}
"""Marks a field whose value is the number of a step, or a tuple of such numbers."""


def belongs_to(feature: str) -> dict[str, Any]:
    """Marks a field that keeps its default unless the feature is used."""
    return {_FEATURE: feature}


class Switch(NamedTuple):
    """A field that belongs to a feature."""

    name: str
    feature: str
    off: Any


@cache
def switches(record: type) -> tuple[Switch, ...]:
    return tuple(
        Switch(field.name, field.metadata[_FEATURE], field.default)
        for field in attrs.fields(record)
        if _FEATURE in field.metadata
    )


@cache
def step_fields(record: type) -> tuple[str, ...]:
    return tuple(field.name for field in attrs.fields(record) if _STEPS in field.metadata)
