"""What the cures of several defects have in common."""

from bisect import bisect
from collections.abc import Callable
from functools import partial

from attrs import evolve

from stepcheck_spec.engine import Engine
from stepcheck_spec.records import Config, Request

SCHEDULER = "vllm.v1.core.sched.scheduler:Scheduler"
SCHEDULE = f"{SCHEDULER}.schedule"
SINCE = "vllm>=0.35"
"""Earlier releases are not driven with the later features, so nobody can say."""
STALLED = "has not ended|without reaching a new position"
"""A cure that refuses a request would mend anything, so it is for these symptoms alone."""

Blocks = Callable[[Config], int]


def demanding(more: Blocks, margin: Blocks = lambda config: 0) -> type[Engine]:
    """The cure for a start-up check that asks for so many blocks too few.

    A scenario's pool is as it is, so this refuses the requests that the mended check would not
    have promised. The engine still allocates up to its real `max_model_len`, past the end of a
    shorter request, and where the pool is short the `margin` allows for that.
    """

    class Cure(Engine):
        @classmethod
        def largest_request(cls, config: Config) -> int:
            def is_refused(length: int, spare: int = 0) -> bool:
                blocks = config.num_blocks - more(config) - spare
                fitted = cls.fit(evolve(config, max_model_len=length, num_blocks=max(1, blocks)))
                return fitted.num_blocks > blocks or fitted.max_model_len < length

            longest = super().largest_request(config)
            if not (more(config) and longest and is_refused(longest)):
                return longest
            return bisect(range(1, longest), False, key=partial(is_refused, spare=margin(config)))

        def refuses(self, request: Request) -> bool:
            size = len(request.prompt) + request.max_tokens
            too_long = min(size, self.config.max_model_len) > self.largest_request(self.config)
            return too_long or super().refuses(request)  # type: ignore[misc]

    return Cure
