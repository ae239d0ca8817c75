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

_FEATURES, _STEPS = "features", "steps"

HOLDS_STEPS: dict[str, Any] = {_STEPS: True}
"""Marks a field whose value is the number of a step, or a tuple of such numbers."""


def belongs_to(feature: str) -> dict[str, Any]:
    """Marks a field that keeps its default unless the feature is used."""
    return {_FEATURES: (feature,)}


def holds_parts_of(*features: str) -> dict[str, Any]:
    """Marks a tuple that several features share, as they do the caches.

    In a scenario, each entry has a set of `features`, and a method that gives it `without` some.
    """
    return {_FEATURES: features}


class Switch(NamedTuple):
    """A field that belongs to a feature. One that is shared has a switch for each."""

    name: str
    feature: str
    off: Any
    is_shared: bool

    def is_on(self, value: Any) -> bool:
        if self.is_shared:
            return any(self.feature in part.features for part in value)
        return bool(value != self.off)

    def turned_off(self, value: Any) -> Any:
        if not self.is_shared:
            return self.off
        left = tuple(filter(None, (part.without([self.feature]) for part in value)))
        is_used = any(part.features for part in left) or left == value
        return left if is_used else self.off


@cache
def switches(record: type) -> tuple[Switch, ...]:
    return tuple(
        Switch(field.name, feature, field.default, len(field.metadata[_FEATURES]) > 1)
        for field in attrs.fields(record)
        for feature in field.metadata.get(_FEATURES, ())
    )


@cache
def step_fields(record: type) -> tuple[str, ...]:
    return tuple(field.name for field in attrs.fields(record) if _STEPS in field.metadata)
