"""What the user asked of one run of the suite."""

from pathlib import Path

from attrs import frozen


@frozen(kw_only=True)
class Settings:
    seed: int = 0
    seconds: float | None = None
    """How long to search. Without it, a fixed number of scenarios is played."""
    corpus: bool = True
    strict: bool = False
    folder: Path = Path(".stepcheck")
    """Where the report and the failing scenarios go."""
