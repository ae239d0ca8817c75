"""The lines of a recording, as records.

docs/reference/formats.md describes them for other writers.
"""

from collections.abc import Mapping

from attrs import field, frozen
from attrs.validators import gt, in_, optional

from stepcheck_spec.cache_records import State, Table
from stepcheck_spec.converters import FrozenDict
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Agreed, Config, Exclusion, Request, Step

FORMAT = 1


@frozen
class Header:
    config: Config
    engine: str = "the engine"
    largest_request: int | None = field(default=None, validator=optional(gt(0)))
    features: frozenset[str] = frozenset()
    promises: frozenset[str] = frozenset()
    waivers: Mapping[str, str] = FrozenDict()
    patience: int = Profile().patience

    @classmethod
    def of(cls, engine: str, config: Config, largest_request: int, profile: Profile) -> "Header":
        declared = profile.features, profile.promises, profile.waivers, profile.patience
        return cls(config, engine, largest_request, *declared)

    @property
    def profile(self) -> Profile:
        return Profile(self.features, self.promises, self.waivers, patience=self.patience)


@frozen
class SubmittedLine(Request):
    last: bool = False


@frozen(kw_only=True)
class TableLine(Table):
    keep: int = 0


@frozen
class RowLine:
    """A `Row` and its `Sampled`. Its table is `keep` entries of the one before, then its own."""

    request_id: str
    start: int
    tokens: tuple[int, ...]
    sampled: tuple[int, ...]
    keep: int = 0
    blocks: tuple[int, ...] | None = None
    slots: tuple[int, ...] | None = None
    write_slots: tuple[int, ...] | None = None
    num_drafts: int = 0
    drafts: tuple[int, ...] = ()
    caches: tuple[TableLine | State, ...] = ()
    lookahead: int = 0


@frozen
class RanLine:
    rows: tuple[RowLine, ...] = ()
    rank: int = 0
    kind: str | None = None
    copies: tuple[tuple[int, int], ...] = ()
    agreed: Mapping[str, Agreed] = FrozenDict()
    drops: tuple[str, ...] = ()
    encodes: tuple[str, ...] = ()


@frozen
class SteppedLine(Step):
    """A long queue would fill the file, so `excluded` may be told as a change too."""

    excluded: Mapping[str, Exclusion] = FrozenDict()
    excluded_as_before_except: tuple[str, ...] | None = None


@frozen
class CrashedLine:
    call: str
    how: str = field(validator=in_(("raises", "hangs", "exits")))
    detail: str
    place: str = ""
    traceback: str = ""
