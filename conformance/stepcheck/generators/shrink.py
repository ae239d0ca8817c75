"""Reduces a failing scenario to what a person would have written."""

from collections.abc import Callable, Iterator
from itertools import combinations, permutations
from typing import Any

from attrs import evolve

from stepcheck.engines.target import CONFIG_SWITCHES, REQUEST_SWITCHES, Target
from stepcheck.generators.mutate import reshape
from stepcheck.generators.requests import renamed
from stepcheck.scenarios.choices import Choices
from stepcheck.scenarios.prompts import private_prompts
from stepcheck_spec.scenario import Scenario, ScriptedRequest

_LIMITS = ("num_blocks", "max_model_len", "max_batch_tokens", "max_batch_requests", "block_size")
_JUMPS_EACH = 60
_FEW = 6

Pass = Callable[[Scenario], Iterator[Scenario]]


def size(scenario: Scenario) -> tuple[int, ...]:
    """What makes a scenario hard to read, the worst first."""
    config, requests = scenario.config, scenario.requests
    switches = [getattr(config, name) - off for name, off in CONFIG_SWITCHES.values()]
    extras = [
        getattr(each, name) != off for name, off in REQUEST_SWITCHES.values() for each in requests
    ]
    return (
        len(requests),
        sum(switches) + sum(extras) + len(config.options) + len(scenario.cache_resets),
        sum(len(request.prompt) + request.max_tokens for request in requests),
        sum(each.arrives + (each.aborts or 0) + abs(each.priority) + each.rank for each in requests)
        + sum(scenario.cache_resets),
        sum(getattr(config, name) for name in _LIMITS),
    )


class Shrinker:
    """Greedy descent: it takes any smaller scenario that still fails, until no pass finds one."""

    def __init__(self, target: Target, scenario: Scenario, fails: Callable[[Scenario], bool]):
        self.best = scenario
        self._target = target
        self._fails = fails
        self._tried = {scenario}

    def shrink(self) -> Scenario:
        self._descend()
        while self._jump():
            self._descend()
        for tidy in (_in_order_of_arrival, _with_private_prompts):
            for candidate in tidy(self.best):
                if self._fails(candidate):
                    self.best = candidate
                    break
        return self.best

    def _descend(self) -> None:
        while any([self._exhaust(each) for each in _PASSES]) or self._exhaust(_two_at_once):  # noqa: C419
            pass

    def _jump(self) -> bool:
        """Leave a local minimum: drop a request or a feature, and reshape what is left."""
        choices, start = Choices(len(self._tried)), self.best
        simpler = [*_fewer_requests(start), *_fewer_features(start)]
        simpler = [each for each in simpler if each.requests and size(each)[:2] < size(start)[:2]]
        for _ in range(_JUMPS_EACH * min(len(simpler), 8)):
            if self._take(reshape(self._target, choices, choices.pick(simpler))):
                return True
        return False

    def _exhaust(self, candidates: Pass) -> bool:
        before = self.best
        while any(map(self._take, candidates(self.best))):
            pass
        return self.best is not before

    def _take(self, candidate: Scenario) -> bool:
        # Lowering a limit shortens the requests with it, so that none turns oversize on the way.
        oversize = candidate.config == self.best.config or self._has_oversize(self.best)
        candidate = self._target.adapt(candidate, oversize)
        if size(candidate) >= size(self.best) or candidate in self._tried:
            return False
        self._tried.add(candidate)
        if self._fails(candidate):
            self.best = candidate
        return self.best is candidate

    def _has_oversize(self, scenario: Scenario) -> bool:
        largest = self._target.largest_request(scenario.config)
        return any(len(each.prompt) + each.max_tokens > largest for each in scenario.requests)


def _lower(value: int, least: int) -> list[int]:
    steps = (least, least + 1, value // 2, value * 3 // 4, value - 2, value - 1)
    return sorted({each for each in steps if least <= each < value})


def _configured(scenario: Scenario, **changes: Any) -> Scenario:
    return evolve(scenario, config=evolve(scenario.config, **changes))


def _edited(scenario: Scenario, index: int, **changes: Any) -> Scenario:
    requests = list(scenario.requests)
    requests[index] = evolve(requests[index], **changes)
    return evolve(scenario, requests=requests)


def _retimed(scenario: Scenario, new: Callable[[int], int]) -> Scenario:
    requests = [
        evolve(each, arrives=new(each.arrives), aborts=each.aborts and new(each.aborts))
        for each in scenario.requests
    ]
    return Scenario(scenario.config, requests, sorted(set(map(new, scenario.cache_resets))))


def _fewer_requests(scenario: Scenario) -> Iterator[Scenario]:
    requests = scenario.requests
    span = len(requests)
    while span := span // 2:
        for end in range(len(requests), 0, -span):
            yield evolve(scenario, requests=requests[: max(0, end - span)] + requests[end:])


def _merged_requests(scenario: Scenario) -> Iterator[Scenario]:
    """One request takes over the work of another, which may only be there to pass the time."""
    config, requests = scenario.config, scenario.requests
    if len(requests) > _FEW:
        return
    for (at, heir), (gone, other) in permutations(enumerate(requests), 2):
        more = len(other.prompt) + other.max_tokens
        merged = _edited(scenario, at, max_tokens=heir.max_tokens + more)
        yield _configured(
            evolve(merged, requests=merged.requests[:gone] + merged.requests[gone + 1 :]),
            max_model_len=config.max_model_len + more,
            num_blocks=config.num_blocks - (-more // config.block_size),
            max_batch_tokens=config.max_batch_tokens + (0 if config.chunked_prefill else more),
        )


def _fewer_features(scenario: Scenario) -> Iterator[Scenario]:
    config, resets = scenario.config, scenario.cache_resets
    for name, off in REQUEST_SWITCHES.values():
        yield evolve(scenario, requests=[evolve(each, **{name: off}) for each in scenario.requests])
    for name, off in CONFIG_SWITCHES.values():
        if name == "priority":
            plain = [evolve(each, priority=0) for each in scenario.requests]
            yield _configured(evolve(scenario, requests=plain), priority=False)
            continue
        for value in _lower(getattr(config, name), off):
            yield _configured(scenario, **{name: type(off)(value)})
    if config.chunked_prefill:
        budget = max(config.max_batch_tokens, config.max_model_len)
        yield _configured(scenario, chunked_prefill=False, max_batch_tokens=budget)
    for option in config.options:
        rest = {name: value for name, value in config.options.items() if name != option}
        yield _configured(scenario, options=rest)
    for reset in resets:
        yield evolve(scenario, cache_resets=[each for each in resets if each != reset])


def _smaller_blocks(scenario: Scenario) -> Iterator[Scenario]:
    """Shrink the block, and every length in proportion."""
    config = scenario.config
    for new in _lower(config.block_size, 1):

        def scale(length: int, new: int = new) -> int:
            blocks, rest = divmod(length, config.block_size)
            return max(1, blocks * new + min(rest, max(1, new - 1)))

        requests = [
            evolve(
                each,
                prompt=each.prompt[: scale(len(each.prompt))],
                max_tokens=scale(each.max_tokens),
            )
            for each in scenario.requests
        ]
        yield _configured(
            evolve(scenario, requests=requests),
            block_size=new,
            max_model_len=scale(config.max_model_len),
            max_batch_tokens=scale(config.max_batch_tokens),
        )
        yield _configured(
            scenario, block_size=new, num_blocks=config.num_blocks * config.block_size // new
        )


def _lower_limits(scenario: Scenario) -> Iterator[Scenario]:
    for name in _LIMITS:
        for value in _lower(getattr(scenario.config, name), 1):
            yield _configured(scenario, **{name: value})


def _shorter_waits(scenario: Scenario) -> Iterator[Scenario]:
    """Close each gap in the script, moving all that follows it."""
    arrivals = [each.arrives for each in scenario.requests]
    aborts = [each.aborts or 0 for each in scenario.requests]
    cues = sorted({0, *arrivals, *aborts, *scenario.cache_resets})
    for before, cue in zip(cues, cues[1:], strict=False):  # noqa: RUF007
        for gap in _lower(cue - before, 0):
            yield _retimed(scenario, _closing(cue, cue - before - gap))


def _closing(cue: int, by: int) -> Callable[[int], int]:
    return lambda step: step - by if step >= cue else step


def _plainer_requests(scenario: Scenario) -> Iterator[Scenario]:
    for index, request in enumerate(scenario.requests):
        for changes in _plainer(request):
            yield _edited(scenario, index, **changes)


def _plainer(request: ScriptedRequest) -> Iterator[dict[str, Any]]:
    for name, off in REQUEST_SWITCHES.values():
        if getattr(request, name) != off:
            yield {name: off}
    yield from ({"prompt": request.prompt[:length]} for length in _lower(len(request.prompt), 1))
    for name, least in (("max_tokens", 1), ("arrives", 0), ("priority", 0), ("rank", 0)):
        yield from ({name: value} for value in _lower(getattr(request, name), least))
    yield from ({"priority": -value} for value in _lower(-request.priority, 1))
    yield from ({"aborts": step} for step in _lower(request.aborts or 0, request.arrives))


def _two_at_once(scenario: Scenario) -> Iterator[Scenario]:
    """Two changes that only work together, such as a shorter prompt and a smaller pool."""
    if len(scenario.requests) > _FEW:
        return
    for one, other in combinations(_nudges(scenario), 2):
        yield other(one(scenario))
    for fewer in _fewer_requests(scenario):
        yield from _lower_limits(fewer)


def _nudges(scenario: Scenario) -> list[Callable[[Scenario], Scenario]]:
    def limit(name: str) -> Callable[[Scenario], Scenario]:
        return lambda each: _configured(each, **{name: max(1, getattr(each.config, name) - 1)})

    def edit(index: int, **changes: Any) -> Callable[[Scenario], Scenario]:
        return lambda each: _edited(each, index, **changes)

    nudges = [limit(name) for name in _LIMITS]
    for index, request in enumerate(scenario.requests):
        for cut in {1, scenario.config.block_size}:
            if len(request.prompt) > cut:
                nudges.append(edit(index, prompt=request.prompt[:-cut]))
            if request.max_tokens > cut:
                nudges.append(edit(index, max_tokens=request.max_tokens - cut))
        if request.arrives:
            nudges.append(edit(index, arrives=request.arrives - 1))
    return nudges


def adjacent(scenario: Scenario) -> Iterator[Scenario]:
    """The scenarios with one limit, length or time a little larger."""
    for more in {1, scenario.config.block_size}:
        for name in _LIMITS:
            yield _configured(scenario, **{name: getattr(scenario.config, name) + more})
        for index, request in enumerate(scenario.requests[:_FEW]):
            yield _edited(scenario, index, max_tokens=request.max_tokens + more)
            yield _edited(scenario, index, prompt=request.prompt + request.prompt[-1:] * more)
            if request.aborts is None:
                yield _edited(scenario, index, arrives=request.arrives + more)
            else:
                yield _edited(scenario, index, aborts=request.aborts + more)


def _in_order_of_arrival(scenario: Scenario) -> Iterator[Scenario]:
    requests = sorted(scenario.requests, key=lambda request: request.arrives)
    yield evolve(scenario, requests=renamed(requests), note="")


def _with_private_prompts(scenario: Scenario) -> Iterator[Scenario]:
    """Prompts that a file can give as numbers, or failing that, small token ids."""
    requests = scenario.requests
    small: dict[int, int] = {}
    for prompts in (
        private_prompts([len(each.prompt) for each in requests]),
        [
            [
                small.setdefault(token, 10 + len(small)) if token > 9 else token
                for token in each.prompt
            ]
            for each in requests
        ],
    ):
        edited = [
            evolve(each, prompt=prompt) for each, prompt in zip(requests, prompts, strict=True)
        ]
        yield evolve(scenario, requests=edited)


_PASSES: tuple[Pass, ...] = (
    _fewer_requests,
    _fewer_features,
    _smaller_blocks,
    _shorter_waits,
    _plainer_requests,
    _lower_limits,
    _merged_requests,
)
