"""Checks on the numbers of a model's settings, as attrs validators. They come from JSON files."""

import math
from typing import Any

from attrs import Attribute


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}")


def count(_: object, attribute: "Attribute[Any]", value: object) -> None:
    check_count(attribute.name, value)


def positive(_: object, attribute: "Attribute[Any]", value: object) -> None:
    if not (isinstance(value, int | float) and 0 < value < math.inf):
        raise ValueError(f"{attribute.name} must be a positive number, not {value!r}")
