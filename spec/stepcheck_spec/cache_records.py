"""The records for a model with several caches: what each is, and where a row is in it."""

from collections.abc import Collection
from enum import StrEnum
from typing import Any

from attrs import evolve, field, frozen

from stepcheck_spec.converters import number, optional_sequence, pairs
from stepcheck_spec.errors import unknown


class CacheKind(StrEnum):
    """Which positions a row reads."""

    FULL = "full"
    WINDOW = "window"
    """The last `span`, its own included."""
    CHUNK = "chunk"
    """Those since the last multiple of `span`."""
    STATE = "state"
    """None. It reads one state, which sums up all that came before."""


_FEATURE_OF = {
    CacheKind.WINDOW: "sliding_window",
    CacheKind.CHUNK: "local_attention",
    CacheKind.STATE: "recurrent_state",
}
_DRAFTER = "drafter_cache"
CACHE_FEATURES = (*_FEATURE_OF.values(), _DRAFTER)


def _kind(kind: Any) -> CacheKind:
    if kind not in list(CacheKind):
        raise ValueError(unknown("kind", kind, CacheKind))
    return CacheKind(kind)


@frozen(kw_only=True)
class Cache:
    """Layers that share one block table."""

    kind: CacheKind = field(default=CacheKind.FULL, converter=_kind)
    span: int | None = None
    """Of a window or a chunk, in tokens."""
    block_size: int | None = None
    """By default the config's. For a state it is the spacing of the checkpoints."""
    num_blocks: int | None = None
    """Its own pool. By default it shares the config's."""
    lookahead: int = 0
    """1 if a drafter keeps its KV here, in which each position also holds the token after it."""

    def __attrs_post_init__(self) -> None:
        has_a_span = self.kind in (CacheKind.WINDOW, CacheKind.CHUNK)
        if has_a_span != (self.span is not None):
            raise ValueError(f"a {self.kind} cache {'needs a' if has_a_span else 'has no'} 'span'")
        for name in ("span", "block_size", "num_blocks"):
            if (value := getattr(self, name)) is not None and value < 1:
                raise ValueError(f"'{name}' must be at least 1, and is {value}")
        if self.lookahead not in (0, self.kind is not CacheKind.STATE):
            raise ValueError("'lookahead' is 0 or 1, and only 0 for a state")

    @property
    def features(self) -> set[str]:
        own = [_FEATURE_OF[self.kind]] if self.kind in _FEATURE_OF else []
        return {*own, *[_DRAFTER] * self.lookahead}

    def without(self, features: Collection[str]) -> "Cache | None":
        if _FEATURE_OF.get(self.kind) in features:
            return None
        return evolve(self, lookahead=0) if _DRAFTER in features else self

    def first_read(self, start: int) -> int:
        """The first position that an attention row from `start` reads."""
        if self.span is None:
            return 0
        if self.kind is CacheKind.WINDOW:
            return max(0, start - self.span + 1)
        return start - start % self.span


@frozen(kw_only=True)
class Table:
    """A row in an attention cache. None is no address, and an entry that it never reads is free."""

    blocks: tuple[int | None, ...] | None = field(default=None, converter=optional_sequence)
    """From position 0."""
    slots: tuple[int | None, ...] | None = field(default=None, converter=optional_sequence)
    write_slots: tuple[int | None, ...] | None = field(default=None, converter=optional_sequence)
    """One per token. None throws that token's KV away."""
    reads_first: bool = False
    """It reads only what is before its start, and before anything is written, as a ring does."""
    scratch: int = field(default=0, converter=number)
    """How many positions the drafter scribbles on, after the accepted ones."""
    next_token: int | None = field(default=None, converter=number)
    """What the drafter takes to follow the row. By default it is the token that is sampled."""


@frozen(kw_only=True)
class State:
    """A row in a state cache."""

    read: int | None = field(default=None, converter=number)
    """The block with the state after `start` tokens. None is the empty state."""
    writes: tuple[tuple[int, int], ...] = field(default=(), converter=pairs)
    """Each is the length of a prefix, and the block in which the state after it is saved."""
