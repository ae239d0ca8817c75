"""A scenario: one config, and a script of arrivals, aborts and cache resets."""

from attrs import field, frozen
from attrs.validators import ge, optional

from stepcheck_spec.converters import sequence
from stepcheck_spec.records import Config, Request


@frozen
class ScriptedRequest(Request):
    """A request, and the steps before which it arrives and is aborted."""

    arrives: int = field(default=0, validator=ge(0), kw_only=True)
    aborts: int | None = field(default=None, validator=optional(ge(0)), kw_only=True)

    def plain(self) -> Request:
        """The request as the engine sees it, without its future."""
        return Request(
            self.id,
            self.prompt,
            self.max_tokens,
            self.stop_token,
            self.priority,
            self.namespace,
            self.rank,
        )


@frozen
class Scenario:
    """Before a step come its arrivals in order, then its aborts, then its reset."""

    config: Config
    requests: tuple[ScriptedRequest, ...] = field(converter=sequence)
    cache_resets: tuple[int, ...] = field(default=(), converter=sequence)
    note: str = field(default="", eq=False)
