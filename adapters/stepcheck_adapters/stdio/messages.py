"""What an engine sends, beside the spec's own `Batch` and `Step`. protocol.schema.json agrees."""

import re
from collections.abc import Mapping

from attrs import field, fields_dict, frozen, make_class
from attrs.validators import deep_iterable, ge, gt, lt

from stepcheck_adapters.origins import Origin
from stepcheck_spec.converters import FrozenDict
from stepcheck_spec.errors import unknown
from stepcheck_spec.events import Action
from stepcheck_spec.profile import Profile
from stepcheck_spec.records import Config, Scalar

OPTIONAL_CALLS = ("fit", "largest_request")


def _is_optional_call(record: object, attribute: object, call: str) -> None:
    if call not in OPTIONAL_CALLS:
        raise ValueError(unknown("optional call", call, OPTIONAL_CALLS))


def _is_pattern(record: object, attribute: object, pattern: str) -> None:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern!r:.80} is no regular expression: {error}") from error


def _is_name(record: object, attribute: object, name: str) -> None:
    if not name.isprintable():
        raise ValueError(f"{name!r:.80} has a character that cannot be printed")


@frozen
class KnownEntry:
    """A `Known`, whose predicate and cure stay with the engine."""

    rule: str
    reason: str
    scenario: str = field(validator=_is_name)
    matching: str = field(default="", validator=_is_pattern)
    when: bool = False
    built_in: bool = False
    cure: bool = False
    releases: str = ""


@frozen
class Declared:
    """A `Profile`."""

    features: frozenset[str] = frozenset()
    promises: frozenset[str] = frozenset()
    waivers: Mapping[str, str] = FrozenDict()
    options: Mapping[str, tuple[Scalar, ...]] = FrozenDict()
    patience: int = field(default=Profile().patience, validator=gt(0))
    timeout: float = field(default=Profile().timeout, validator=gt(0))
    known: tuple[KnownEntry, ...] = ()
    defaults: Mapping[str, Scalar] = FrozenDict()


@frozen
class Hello:
    protocol: int
    profile: Declared = Declared()
    answers: tuple[str, ...] = field(default=(), validator=deep_iterable(_is_optional_call))
    origins: tuple[Origin, ...] = ()
    stock: Declared | None = None
    """For a subclass of a built-in adapter, the profile of that one."""


@frozen
class Fitted:
    config: Config


@frozen
class Largest:
    tokens: int


@frozen
class Covered:
    covered: bool


@frozen
class Done:
    """The reply to a call that returns nothing."""


def reply_to(action: type[Action]) -> type:
    """The record for the reply to an action, which has its answer if there is one."""
    if action.answer is None:
        return Done
    return make_class(
        "Answer", {action.answer: field(type=fields_dict(action)[action.answer].type)}, frozen=True
    )


@frozen
class Collective:
    rank: int
    name: str


@frozen
class Poll:
    number: int
    wait: bool = False


@frozen
class Frame:
    file: str = field(validator=_is_name)
    line: int = field(validator=[ge(0), lt(2**31)])
    function: str = field(validator=_is_name)


@frozen
class Crash:
    """An exception or a panic that the engine survived."""

    type: str = field(validator=_is_name)
    message: str = ""
    frames: tuple[Frame, ...] = ()
    """The outermost first."""
