"""The judgement on each survivor, which takes reading and so is kept in a file."""

import tomllib
from enum import StrEnum
from pathlib import Path

LABELS = Path(__file__).with_name("survivors.toml")


class Label(StrEnum):
    EQUIVALENT = "equivalent"
    """No scenario gives other events than the original's."""
    LEGAL = "legal"
    """It behaves differently, and conforms."""
    BREACH = "breach"
    """Some scenario breaks the specification."""


HARMLESS = (Label.EQUIVALENT, Label.LEGAL)


def load_labels() -> dict[str, Label]:
    data = tomllib.loads(LABELS.read_text(encoding="utf-8"))
    if data["format"] != 1:
        raise ValueError(f"{LABELS} has format {data['format']}, and only 1 is known")
    return {name: label for label in Label for group in data[label] for name in group["mutants"]}
