"""A scenario: one config, and a script of what the client does before which step."""

from operator import attrgetter

from attrs import field, fields_dict, frozen
from attrs.validators import ge, optional

from stepcheck_spec.converters import sequence
from stepcheck_spec.fields import HOLDS_STEPS, belongs_to
from stepcheck_spec.records import Config, Feature, PauseMode, Request

_REQUEST_FIELDS = tuple(fields_dict(Request))
_request_values = attrgetter(*_REQUEST_FIELDS)


@frozen
class ScriptedRequest(Request):
    """A request, and the steps before which it arrives and is aborted."""

    arrives: int = field(default=0, validator=ge(0), kw_only=True, metadata=HOLDS_STEPS)
    aborts: int | None = field(
        default=None,
        validator=optional(ge(0)),
        kw_only=True,
        metadata=belongs_to(Feature.ABORT) | HOLDS_STEPS,
    )
    retry: bool = field(default=False, kw_only=True, metadata=belongs_to(Feature.ID_REUSE))
    """The engine gets it under the id of the request listed before it, once that one has ended."""

    def plain(self) -> Request:
        """The request as the engine sees it, without its future."""
        return Request(**dict(zip(_REQUEST_FIELDS, _request_values(self), strict=True)))


@frozen
class Pause:
    """The client pauses the engine, waits until that has completed, and later resumes it."""

    at: int = field(validator=ge(0), metadata=HOLDS_STEPS)
    """The step before which it begins, unless an earlier pause is still under way then."""
    mode: PauseMode = field(default=PauseMode.KEEP, converter=PauseMode)
    lasts: int = field(default=0, validator=ge(0))
    """The steps from its completion to the resume."""
    reset: bool = field(default=False, metadata=belongs_to(Feature.CACHE_RESET))
    """On completion the client resets the cache, as new weights require."""


@frozen
class Scenario:
    """Before a step come its arrivals in order, then its aborts, then its actions.

    An action concerns the whole engine. Each kind has a field here, with an entry for each time.
    """

    config: Config
    requests: tuple[ScriptedRequest, ...] = field(converter=sequence)
    cache_resets: tuple[int, ...] = field(
        default=(), converter=sequence, metadata=belongs_to(Feature.CACHE_RESET) | HOLDS_STEPS
    )
    note: str = field(default="", eq=False)
    pauses: tuple[Pause, ...] = field(
        default=(), converter=sequence, kw_only=True, metadata=belongs_to(Feature.PAUSE)
    )
    soak: bool = field(default=False, kw_only=True, metadata=belongs_to(Feature.SOAK))
    """The requests come again and again, with other tokens, and the engine is weighed."""
    transfer_delays: tuple[int, ...] = field(default=(), converter=sequence, kw_only=True)
    """The steps that each transfer takes, by its number. Later ones take none."""
    transfer_failures: tuple[int, ...] = field(default=(), converter=sequence, kw_only=True)
    """The numbers of those that fail, if they may."""
