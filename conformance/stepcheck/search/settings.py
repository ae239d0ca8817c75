"""What the user asked of one run of the suite."""

import re
from pathlib import Path

from attrs import frozen


@frozen(kw_only=True)
class Settings:
    seed: int = 0
    scenarios: float
    """How many to generate. A count, unlike a time, makes a run repeatable."""
    seconds: float | None = None
    """How long to search, in place of a count."""
    corpus: bool = True
    strict: bool = False
    model: bool = False
    """Also compare logits on a tiny real model."""
    python: str | None = None
    """The interpreter in which the adapter runs, if not this one."""
    folder: Path = Path(".stepcheck")
    """Where the report and the failing scenarios go."""
    home: Path = Path("conformance")
    """Where the user's scenarios and baselines are."""
    baseline: Path | None = None
    """A folder to use in place of the engine's own."""
    accept: str | None = None
    """The reason with which to write the failures into the baseline."""

    @property
    def own_corpus(self) -> Path:
        return self.home / "scenarios"

    def baseline_folder(self, engine: str) -> Path:
        return self.baseline or self.home / "baseline" / file_name(engine)


def file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text).strip(".-")[-100:]
