"""Reduces a failing scenario to what a person would have written.

It works on the scenario, not on the choices that made it, so it serves a mutant or a slice of a
traffic trace as well as a drawn scenario. It is a greedy descent: take any smaller scenario from
the passes in `simpler` that still fails, until none does. A descent can stop at three requests
where two with other lengths would do, so it then tries to jump: drop something, reshape the rest at
random, and descend again from whatever fails.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import attrs
from attrs import evolve

from stepcheck.engines.target import Target
from stepcheck.generators import simpler
from stepcheck.generators.mutate import reshape
from stepcheck.generators.requests import renamed
from stepcheck.scenarios import model
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.edits import actions_of, records_in, steps_in
from stepcheck.scenarios.prompts import PLACEHOLDER, private_prompts, with_placeholders
from stepcheck_spec.fields import switches
from stepcheck_spec.scenario import Scenario

_JUMPS_FROM_EACH, _MOST_STARTS = 60, 8
_FIRST_SMALL_ID = 10
_SIZES = ("encoder_budget", "encoder_cache", "host_blocks")
"""These switches count once, however large."""

_PASSES: tuple[simpler.Pass, ...] = (
    simpler.fewer_requests,
    simpler.fewer_features,
    simpler.plainer_by_feature,
    simpler.smaller_blocks,
    simpler.shorter_waits,
    simpler.plainer_requests,
    simpler.plainer_actions,
    simpler.lower_limits,
    simpler.merged_requests,
)


class Size(NamedTuple):
    """What makes a scenario hard to read. Sizes compare in this order, so the worst comes first."""

    requests: int
    settings: int
    """Options, actions, and the fields of features that are not off."""
    tokens: int
    numbers: int
    """The steps at which things happen, and other numbers of the script, added up."""
    limits: int


def size(scenario: Scenario) -> Size:
    config, requests = scenario.config, scenario.requests
    settings, numbers = len(config.options), sum(steps_in(scenario))
    for record in records_in(scenario):
        kind: type = type(record)
        for name, off in {each.name: each.off for each in switches(kind)}.items():
            value = getattr(record, name)
            distance = abs(value - off) if isinstance(off, int) else 0
            if isinstance(value, tuple):
                settings += len(value)
            elif record is config and name not in _SIZES:
                settings += distance  # Three drafts are harder to follow than one.
            else:
                settings += value != off
                numbers += distance
    numbers += sum(_numbers(entry) for each in actions_of(scenario).values() for entry in each)
    settings += sum(map(bool, scenario.transfer_delays)) + len(scenario.transfer_failures)
    numbers += sum(scenario.transfer_delays) + len(scenario.transfer_delays)
    tokens = sum(len(request.prompt) + request.max_tokens for request in requests)
    limits = sum(getattr(config, name) for name in simpler.LIMITS)
    limits += sum(map(_numbers, config.caches))
    return Size(len(requests), settings, tokens, numbers, limits)


def _numbers(record: Any) -> int:
    values = attrs.astuple(record) if attrs.has(type(record)) else ()
    return sum(value for value in values if type(value) is int)


class Shrinker:
    """`fails` may raise to stop it. `best` is then the smallest failing scenario so far."""

    def __init__(self, target: Target, scenario: Scenario, fails: Callable[[Scenario], bool]):
        self.best = scenario
        self._target = target
        self._fails = fails
        self._size = size(scenario)
        self._tried = {scenario}

    def shrink(self) -> Scenario:
        self._descend()
        while self._jump():
            self._descend()
        for tidy in (_in_order_of_arrival, _with_plain_tokens):
            self.best = next(filter(self._fails, tidy(self.best)), self.best)
        return self.best

    def _descend(self) -> None:
        while True:
            gains = [self._exhaust(each) for each in _PASSES]
            if not any(gains) and not self._exhaust(simpler.two_at_once):
                return

    def _jump(self) -> bool:
        choices, start = Choices(len(self._tried)), self.best
        starts = [
            each
            for each in (*simpler.fewer_requests(start), *simpler.fewer_features(start))
            if each.requests and _parts(size(each)) < _parts(self._size)
        ]
        jumps = _JUMPS_FROM_EACH * min(len(starts), _MOST_STARTS)
        reshaped = (reshape(self._target, choices, choices.pick(starts)) for _ in range(jumps))
        return any(map(self._take, reshaped))

    def _exhaust(self, proposals: simpler.Pass) -> bool:
        """Run one pass until it gains nothing more, and say whether it gained anything."""
        before = self.best
        while any(map(self._take, proposals(self.best))):
            pass
        return self.best is not before

    def _take(self, candidate: Scenario) -> bool:
        # Lowering a limit shortens the requests with it, so that none turns oversize on the way.
        oversize = candidate.config == self.best.config or self._target.has_oversize(self.best)
        candidate = self._target.adapt(candidate, oversize)
        smaller = size(candidate)
        if smaller >= self._size or candidate in self._tried:
            return False
        self._tried.add(candidate)
        if not self._fails(candidate):
            return False
        self.best, self._size = candidate, smaller
        return True


def _parts(whole: Size) -> tuple[int, int]:
    """What a jump must reduce. Its lengths and limits are drawn afresh."""
    return whole.requests, whole.settings


def _in_order_of_arrival(scenario: Scenario) -> Iterator[Scenario]:
    requests = sorted(scenario.requests, key=lambda request: request.arrives)
    yield evolve(scenario, requests=renamed(requests), note="")


def _with_plain_tokens(scenario: Scenario) -> Iterator[Scenario]:
    """Prompts that a file can give as lengths, or failing that, small token ids."""
    requests = scenario.requests
    small = {token: token for token in (*model.VOCABULARY, PLACEHOLDER)}  # These have a meaning.
    first = _FIRST_SMALL_ID - len(small)
    renumbered = [
        tuple(small.setdefault(token, first + len(small)) for token in each.prompt)
        for each in requests
    ]
    private = private_prompts([len(each.prompt) for each in requests])
    for prompts in ([*map(with_placeholders, private, (r.media for r in requests))], renumbered):
        pairs = zip(requests, prompts, strict=True)
        yield evolve(scenario, requests=[evolve(each, prompt=prompt) for each, prompt in pairs])
