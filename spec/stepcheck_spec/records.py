"""What the suite and an engine say to each other, and the features that an engine may declare.

A field that only matters with some feature says so, and the suite derives its handling of the field
from that (see `fields`). A new field is keyword-only, so that old calls keep their meaning.

`Row`, `Batch`, `Output` and `Step` validate nothing: a nonsensical plan must reach the checker.
"""

from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Any, TypeAlias, cast

from attrs import field, frozen
from attrs.validators import ge, min_len

from stepcheck_spec.cache_records import CACHE_FEATURES, Cache, State, Table
from stepcheck_spec.converters import (
    FrozenDict,
    mapping,
    number,
    optional_numbers,
    pairs,
    plain_values,
    sequence,
    setters,
    truths,
)
from stepcheck_spec.fields import belongs_to, holds_parts_of
from stepcheck_spec.media_records import Item

Scalar: TypeAlias = bool | int | float | str | None
Agreed: TypeAlias = Scalar | tuple[int, ...]

TOKEN_IDS = range(2, 32_000)
"""Every prompt token and sampled token in the suite. A draft may be any integer."""


class Feature(StrEnum):
    """Something that the search turns on and off, if the engine declares it.

    The value names the feature's modules in `stepcheck_spec.features` and `stepcheck.features`.
    Features are drawn and played in this order, so one may build on those above it.
    """

    ABORT = "abort"
    NAMESPACE = "namespace"
    MEDIA = "media"
    STOP_TOKEN = "stop_token"
    SEVERAL_STOP_TOKENS = "several_stop_tokens"
    CHUNKED_PREFILL = "chunked_prefill"
    PREFIX_CACHE = "prefix_cache"
    CACHE_RESET = "cache_reset"
    PRIORITY = "priority"
    OVERLAP = "overlap"
    DRAFTS = "drafts"
    DATA_PARALLEL = "data_parallel"
    """Ranks in lockstep, not independent replicas."""
    OVERSIZE = "oversize"
    """The engine ends a request that can never fit."""
    PAUSE = "pause"
    ID_REUSE = "id_reuse"
    SOAK = "soak"
    SLIDING_WINDOW = "sliding_window"
    LOCAL_ATTENTION = "local_attention"
    RECURRENT_STATE = "recurrent_state"
    DRAFTER_CACHE = "drafter_cache"
    OFFLOAD = "offload"
    DISAGGREGATION = "disaggregation"
    """Some ranks only prefill, and the others fetch the KV from them."""


class Kind(StrEnum):
    """A step type."""

    PREFILL = "prefill"
    DECODE = "decode"
    MIXED = "mixed"


class Finish(StrEnum):
    """Why a request ended."""

    STOP = "stop"
    LENGTH = "length"
    ABORTED = "aborted"
    REJECTED = "rejected"
    FAILED = "failed"
    """Its KV was lost on the way."""


class PauseMode(StrEnum):
    """What a pause does with the requests that are open when it begins."""

    KEEP = "keep"
    """They stand still, and go on after it."""
    ABORT = "abort"
    WAIT = "wait"
    """Those that are running go on to their end first."""


class Reason(StrEnum):
    """The reasons for an exclusion that the suite checks. An engine may give others."""

    TOKEN_BUDGET = "token-budget"
    REQUEST_LIMIT = "request-limit"
    CACHE_CAPACITY = "cache-capacity"
    STEP_TYPE = "step-type"
    QUEUED = "queued"
    IN_FLIGHT = "in-flight"


_KINDS: dict[str | None, str] = {kind: kind for kind in Kind}
_FINISHES: dict[str | None, str] = {finish: finish for finish in Finish}


def _kind(kind: str | None) -> str | None:
    return _KINDS.get(kind, kind)


@frozen
class Config:
    """The limits and switches of one rank."""

    max_batch_tokens: int = field(validator=ge(1))
    max_batch_requests: int = field(validator=ge(1))
    block_size: int = field(validator=ge(1))
    num_blocks: int = field(validator=ge(1))
    """Usable blocks: a null block does not count."""
    max_model_len: int = field(validator=ge(1))
    chunked_prefill: bool = field(default=False, metadata=belongs_to(Feature.CHUNKED_PREFILL))
    prefix_cache: bool = field(default=False, metadata=belongs_to(Feature.PREFIX_CACHE))
    priority: bool = field(default=False, metadata=belongs_to(Feature.PRIORITY))
    overlap: int = field(default=0, validator=ge(0), metadata=belongs_to(Feature.OVERLAP))
    """Batches that may be launched before an earlier result is applied."""
    draft_tokens: int = field(default=0, validator=ge(0), metadata=belongs_to(Feature.DRAFTS))
    ranks: int = field(default=1, validator=ge(1), metadata=belongs_to(Feature.DATA_PARALLEL))
    options: Mapping[str, Any] = field(default=FrozenDict(), converter=mapping)
    """The engine's own settings, as JSON scalars. A missing one means the engine's default."""
    stop_tokens: tuple[int, ...] = field(
        default=(),
        converter=sequence,
        kw_only=True,
        metadata=belongs_to(Feature.SEVERAL_STOP_TOKENS),
    )
    """Each of these ends any request, as a model's end-of-sequence tokens do."""
    caches: tuple[Cache, ...] = field(
        default=(), converter=sequence, kw_only=True, metadata=holds_parts_of(*CACHE_FEATURES)
    )
    """With none, there is one cache of full attention, which a row addresses by itself."""
    encoder_budget: int = field(
        default=0, validator=ge(0), kw_only=True, metadata=belongs_to(Feature.MEDIA)
    )
    """The sizes of the items that one batch may encode. 0 is no limit."""
    encoder_cache: int = field(
        default=0, validator=ge(0), kw_only=True, metadata=belongs_to(Feature.MEDIA)
    )
    """Those of the encodings that a rank may hold. 0 is no limit."""
    whole_items: bool = field(default=False, kw_only=True, metadata=belongs_to(Feature.MEDIA))
    """No row may stop within an item."""
    host_blocks: int = field(
        default=0, validator=ge(0), kw_only=True, metadata=belongs_to(Feature.OFFLOAD)
    )
    """The size of each rank's second tier."""
    prefill_ranks: int = field(
        default=0, validator=ge(0), kw_only=True, metadata=belongs_to(Feature.DISAGGREGATION)
    )
    """With any, the ranks are independent instances, of which so many of the first only prefill."""

    @property
    def moves_kv(self) -> bool:
        return bool(self.host_blocks or self.prefill_ranks)


@frozen
class Request:
    """A prompt to continue."""

    id: str
    prompt: tuple[int, ...] = field(converter=sequence, validator=min_len(1))
    max_tokens: int = field(validator=ge(1))
    stop_token: int | None = field(default=None, metadata=belongs_to(Feature.STOP_TOKEN))
    priority: int = field(default=0, metadata=belongs_to(Feature.PRIORITY))
    """Lower is more urgent."""
    namespace: str | None = field(default=None, metadata=belongs_to(Feature.NAMESPACE))
    """A cache salt or a LoRA: equal prefixes share KV only within one namespace."""
    rank: int = field(default=0, validator=ge(0), metadata=belongs_to(Feature.DATA_PARALLEL))
    stop_tokens: tuple[int, ...] = field(
        default=(),
        converter=sequence,
        kw_only=True,
        metadata=belongs_to(Feature.SEVERAL_STOP_TOKENS),
    )
    """Each of these ends it too, beside `stop_token` and those of the config."""
    media: tuple[Item, ...] = field(
        default=(), converter=sequence, kw_only=True, metadata=belongs_to(Feature.MEDIA)
    )
    """In order, and apart."""
    prefill_rank: int | None = field(
        default=None, kw_only=True, metadata=belongs_to(Feature.DISAGGREGATION)
    )
    """Where its prompt is computed, before `rank` takes over."""


@frozen(init=False)
class Row:
    """One request's part of a batch. It writes its own positions, and reads all up to its end."""

    request_id: str
    start: int
    """The position of the first token, after any correction by the worker."""
    tokens: tuple[int, ...]
    """Drafts come last."""
    blocks: tuple[int, ...] | None = None
    """The block table, without null padding."""
    slots: tuple[int, ...] | None = None
    """One slot per position, in place of `blocks`."""
    write_slots: tuple[int, ...] | None = None
    """One slot per token, for an engine that computes write addresses separately."""
    num_drafts: int = 0
    caches: tuple[Table | State, ...] = field(default=(), metadata=holds_parts_of(*CACHE_FEATURES))
    """One for each of the config's caches, in place of the three fields for addresses."""
    lookahead: int = field(default=0, metadata=belongs_to(Feature.MEDIA))
    """It also needs the encodings of so many further positions, as a drafter does."""

    def __init__(
        self,
        request_id: str,
        start: int,
        tokens: Iterable[int],
        blocks: Iterable[int] | None = None,
        slots: Iterable[int] | None = None,
        write_slots: Iterable[int] | None = None,
        num_drafts: int = 0,
        *,
        caches: Iterable[Table | State] = (),
        lookahead: int = 0,
    ) -> None:
        # A run makes millions of rows and outputs. Converters would double the cost of each.
        set_id, set_start, set_tokens, set_blocks, set_slots, set_writes, set_drafts = _SET_ROW
        set_id(self, request_id)
        set_start(self, start if type(start) is int else number(start))
        set_tokens(self, tokens if type(tokens) is tuple else sequence(tokens))
        set_blocks(self, blocks if blocks is None or type(blocks) is tuple else sequence(blocks))
        set_slots(self, None if slots is None else sequence(slots))
        set_writes(self, None if write_slots is None else sequence(write_slots))
        set_drafts(self, num_drafts if type(num_drafts) is int else number(num_drafts))
        _set_caches(self, caches if type(caches) is tuple else sequence(caches))
        _set_lookahead(self, lookahead)


*_SET_ROW, _set_caches, _set_lookahead = setters(Row)


@frozen
class Batch:
    """One forward pass on one rank. Without rows it is a placeholder."""

    rows: tuple[Row, ...] = field(converter=sequence)
    rank: int = 0
    kind: str | None = field(default=None, converter=_kind)
    """A `Kind`, if the engine has step types."""
    copies: tuple[tuple[int, int], ...] = field(default=(), converter=pairs)
    """Source and destination blocks, copied first and in order."""
    agreed: Mapping[str, Agreed] = field(default=FrozenDict(), converter=plain_values, kw_only=True)
    """What this rank believes that all ranks have agreed on for this pass, by name."""
    drops: tuple[str, ...] = field(
        default=(), converter=sequence, kw_only=True, metadata=belongs_to(Feature.MEDIA)
    )
    """The items whose encodings it gives up, before all else."""
    encodes: tuple[str, ...] = field(
        default=(), converter=sequence, kw_only=True, metadata=belongs_to(Feature.MEDIA)
    )


@frozen
class Transfer:
    """A copy between two memories, each a rank's pool or a store with a name.

    With nothing to copy it is a message, and stands for whatever takes time or can be lost.
    """

    source: int | str
    destination: int | str
    blocks: tuple[tuple[int, int], ...] = field(default=(), converter=pairs)
    """Each is an address in the source, and one in the destination."""
    slots: tuple[tuple[int, int], ...] = field(default=(), converter=pairs, kw_only=True)
    stream: str | None = field(default=None, kw_only=True)
    """The transfers of one stream go one after another."""
    after_batches: bool = field(default=False, kw_only=True)
    """It waits for the batches launched so far on its source or, if that is no rank, its target."""
    may_fail: bool = field(default=False, kw_only=True)


@frozen
class Sampled:
    """The model's answer to one row."""

    tokens: tuple[int, ...] = field(converter=sequence)
    """The accepted drafts, then one new token."""
    drafts: tuple[int, ...] = field(default=(), converter=sequence)
    """`draft_tokens` proposals for the next row."""


@frozen(init=False)
class Output:
    """What a client hears about its request."""

    request_id: str
    tokens: tuple[int, ...] = ()
    """New ones only."""
    finish: str | None = None
    """A `Finish`, once the request is over."""

    def __init__(
        self, request_id: str, tokens: Iterable[int] = (), finish: str | None = None
    ) -> None:
        set_id, set_tokens, set_finish = _SET_OUTPUT
        set_id(self, request_id)
        set_tokens(self, tokens if type(tokens) is tuple else sequence(tokens))
        set_finish(self, _FINISHES.get(finish, finish))


_SET_OUTPUT = setters(Output)


@frozen
class Exclusion:
    """Why a request did not run in a step, with the numbers if there are any."""

    reason: str
    needed: int | None = None
    available: int | None = None


def _exclusions(excluded: Mapping[str, Exclusion | str]) -> FrozenDict[str, Exclusion]:
    if set(map(type, excluded.values())) <= {Exclusion}:
        return FrozenDict(cast(Mapping[str, Exclusion], excluded))
    return FrozenDict(
        {id: Exclusion(why) if isinstance(why, str) else why for id, why in excluded.items()}
    )


@frozen
class Vote:
    """A yes-or-no question that the ranks put to each other. It is shown, and never checked."""

    name: str
    quorum: str
    """`all` or `any`: who must be in favour."""
    ballots: tuple[bool, ...] = field(converter=truths)
    """One per rank."""


@frozen(kw_only=True)
class Counters:
    """What the engine's own statistics gained in one step, over all ranks. None is not counted."""

    prefix_queries: int | None = None
    """The prompt tokens of the requests that started. One that resumes does not count."""
    prefix_hits: int | None = None
    """Those of them that were found in the cache."""
    preemptions: int | None = None
    drafted: int | None = None
    accepted: int | None = None


@frozen
class Step:
    """What one turn of the engine's loop gave, over all ranks."""

    outputs: tuple[Output, ...] = field(default=(), converter=sequence)
    free_blocks: tuple[int, ...] | None = field(default=None, converter=optional_numbers)
    """One count per rank: free plus evictable."""
    excluded: Mapping[str, Exclusion] = field(default=FrozenDict(), converter=_exclusions)
    votes: tuple[Vote, ...] = field(default=(), converter=sequence, kw_only=True)
    counters: Counters | None = field(default=None, kw_only=True)
    paused_ranks: tuple[int, ...] = field(
        default=(), converter=sequence, kw_only=True, metadata=belongs_to(Feature.PAUSE)
    )
    """The ranks on which a pause has completed, so that their weights may change."""
    own_free_blocks: tuple[tuple[int, ...], ...] = field(
        default=(), converter=pairs, kw_only=True, metadata=holds_parts_of(*CACHE_FEATURES)
    )
    """For each cache that has a pool of its own, in order, one count per rank."""
