"""What the user asked of one run of the suite."""

from pathlib import Path

from attrs import frozen

from stepcheck.engines.identity import Identity

DEFAULT_SCENARIOS = 3200


@frozen(kw_only=True)
class Settings:
    seed: int = 0
    scenarios: float = DEFAULT_SCENARIOS
    """How many to generate. A count, unlike a time, makes a run repeatable."""
    seconds: float | None = None
    """How long to search, in place of a count."""
    focus: tuple[str, ...] = ()
    """The features, rules and options on which to spend the run."""
    is_a_part: bool = False
    """Other machines play the rest, so what this one leaves unchecked is no shortfall."""
    corpus: bool = True
    strict: bool = False
    model: bool = False
    """Also compare logits on a tiny real model."""
    identity: Identity | None = None
    """How the engine was named, so that another interpreter can find it."""
    base: str | None = None
    """The base revision, as the user gave it."""
    folder: Path = Path(".stepcheck")
    """Where the report and the failing scenarios go."""
    home: Path = Path("conformance")
    """Where the user's scenarios and baselines are."""
    baseline: Path | None = None
    """The folder of the engine's baseline, or where one would be written."""
    accept: str | None = None
    """The reason with which to write the failures into the baseline."""

    @property
    def python(self) -> str | None:
        """The interpreter in which the adapter runs, if not this one."""
        return self.identity.python if self.identity else None

    @property
    def own_corpus(self) -> Path:
        return self.home / "scenarios"

    @property
    def kept_corpus(self) -> Path:
        """Where a timed run leaves its scenarios for the next."""
        return self.folder / "corpus"

    @property
    def saved_failures(self) -> Path:
        key = self.identity.key(self.home.parent) if self.identity else "engine"
        return self.folder / "saved" / key
