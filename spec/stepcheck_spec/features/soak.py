"""The feature `soak`: the same kind of traffic comes many times over, and the engine is weighed.

A server runs for weeks, so a dictionary that keeps one entry for each request will end it. No batch
shows such a leak. The client therefore asks the idle engine what it holds, once early and once
after ten times the traffic.
"""

from collections.abc import Mapping
from typing import ClassVar

from attrs import define, field, frozen

from stepcheck_spec.converters import mapping
from stepcheck_spec.events import Action
from stepcheck_spec.features.meaning import Meaning
from stepcheck_spec.pools import Pools
from stepcheck_spec.records import Feature
from stepcheck_spec.rules.base import Rule

_THINGS_FOR_EACH_SLOT, _SPARE_THINGS = 2, 16
"""What may still be filling up after the first weighing, as a prefix cache's index is."""


@frozen
class Weighed(Action):
    """The idle engine has said how many things it holds, and where."""

    name = "weigh"
    method = "weigh"
    answer = "holds"

    holds: Mapping[str, int] = field(converter=mapping)


@define(eq=False)
class NoGrowth(Rule):
    """An idle engine holds no more after ten times the traffic."""

    id = "no-growth"
    needs = Feature.SOAK
    clauses: ClassVar = {
        "grows": (
            "Between the first weighing and a later one, no place gains more than 16 things plus "
            "two for each slot of the pools."
        )
    }
    exercised_when = "more requests came between two weighings than a place may gain things"

    _first: tuple[Mapping[str, int], int] | None = None
    """What it held, and after how many requests."""

    def on_action(self, action: Action) -> None:
        if not isinstance(action, Weighed):
            return
        config, requests = self.run.config, self.run.submitted
        if self._first is None:
            self._first = action.holds, requests
            return
        before, requests_before = self._first
        pools = Pools(config)
        blocks = sum(pools.sizes.values()) or config.num_blocks
        slots = config.ranks * blocks * max(pools.widths, default=config.block_size)
        allowed = _SPARE_THINGS + _THINGS_FOR_EACH_SLOT * slots
        self.exercised |= bool(before) and requests - requests_before > allowed
        for place, now in action.holds.items():
            if now - before.get(place, 0) > allowed:
                self.fail(
                    "grows",
                    f"the idle engine holds {now} things in {place} after {requests} requests, "
                    f"and held {before.get(place, 0)} there after {requests_before}.",
                )


MEANING = Meaning(actions=(Weighed,), policy_rules=(NoGrowth,))
