"""The shrinker's passes. Each takes a scenario, and proposes simpler ones, the boldest first.

A pass need not be careful. The shrinker fits each proposal to the engine, throws away what is no
smaller, and keeps only what still fails. The passes over features read the marks on the records'
fields, so they cover a new feature without a change here.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, pairwise, permutations
from typing import Any, TypeAlias

import attrs
from attrs import evolve

from stepcheck.features.catalogue import SUPPORT
from stepcheck.scenarios.edits import (
    actions_of,
    features_in,
    lower,
    retimed,
    steps_in,
    with_config,
    with_request,
    without,
)
from stepcheck.scenarios.hooks import Fields
from stepcheck_spec.fields import switches
from stepcheck_spec.records import Feature
from stepcheck_spec.scenario import Scenario

Pass: TypeAlias = Callable[[Scenario], Iterator[Scenario]]
Edit: TypeAlias = Callable[[Scenario], Scenario]

LIMITS = ("num_blocks", "max_model_len", "max_batch_tokens", "max_batch_requests", "block_size")
FEW_REQUESTS = 6
"""The passes that try pairs of changes wait until there are no more than this."""


def fewer_requests(scenario: Scenario) -> Iterator[Scenario]:
    """Drop half of the requests, then a quarter, and so on down to one at a time."""
    requests = scenario.requests
    span = len(requests)
    while span := span // 2:
        for end in range(len(requests), 0, -span):
            yield evolve(scenario, requests=requests[: max(0, end - span)] + requests[end:])


def fewer_features(scenario: Scenario) -> Iterator[Scenario]:
    """Switch a whole feature off, turn one down (3 drafts to 1), or drop an option or an action."""
    config, used = scenario.config, features_in(scenario)
    yield from (without(scenario, feature) for feature in Feature if feature in used)
    for changes in _plainer_switches(config):
        if not any(value is False for value in changes.values()):  # Those were tried whole.
            yield with_config(scenario, **changes)
    for option in config.options:
        rest = {name: value for name, value in config.options.items() if name != option}
        yield with_config(scenario, options=rest)
    for kind, entries in actions_of(scenario).items():
        for fewer in _each_dropped(entries):
            yield _with_actions(scenario, kind, fewer)


def smaller_blocks(scenario: Scenario) -> Iterator[Scenario]:
    """Shrink the block, and either every length in proportion or nothing else.

    A prompt of two blocks and a token stays one of two blocks and a token, so a bug at the edge of
    a block survives the step from blocks of 16 to blocks of 2.
    """
    config = scenario.config
    for new in lower(config.block_size, 1):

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
        yield with_config(
            evolve(scenario, requests=requests),
            block_size=new,
            max_model_len=scale(config.max_model_len),
            max_batch_tokens=scale(config.max_batch_tokens),
        )
        slots = config.num_blocks * config.block_size
        yield with_config(scenario, block_size=new, num_blocks=slots // new)


def shorter_waits(scenario: Scenario) -> Iterator[Scenario]:
    """Close each gap in the script, moving all that follows it: steps 0, 9, 10 become 0, 1, 2."""
    for before, after in pairwise(sorted({0, *steps_in(scenario)})):
        for gap in lower(after - before, 0):
            yield retimed(scenario, _moving(after, to=before + gap))


def plainer_requests(scenario: Scenario) -> Iterator[Scenario]:
    """Make one request shorter, earlier or less special."""
    for index, request in enumerate(scenario.requests):
        for changes in _plainer_switches(request):
            yield with_request(scenario, index, **changes)
        for length in lower(len(request.prompt), 1):
            yield with_request(scenario, index, prompt=request.prompt[:length])
        for max_tokens in lower(request.max_tokens, 1):
            yield with_request(scenario, index, max_tokens=max_tokens)
        for arrives in lower(request.arrives, 0):
            yield with_request(scenario, index, arrives=arrives)


def plainer_actions(scenario: Scenario) -> Iterator[Scenario]:
    """Make one action that is a record earlier, shorter or less special."""
    for kind, entries in actions_of(scenario).items():
        for index, entry in enumerate(entries):
            for changes in _plainer_action(entry) if attrs.has(type(entry)) else ():
                plainer = (*entries[:index], evolve(entry, **changes), *entries[index + 1 :])
                yield _with_actions(scenario, kind, plainer)


def plainer_by_feature(scenario: Scenario) -> Iterator[Scenario]:
    """What each feature in use proposes itself."""
    used = features_in(scenario)
    for feature, support in SUPPORT.items():
        if feature in used:
            yield from support.simplify(scenario)


def lower_limits(scenario: Scenario) -> Iterator[Scenario]:
    for name in LIMITS:
        for value in lower(getattr(scenario.config, name), 1):
            yield with_config(scenario, **{name: value})


def merged_requests(scenario: Scenario) -> Iterator[Scenario]:
    """One request takes over the work of another, which may only be there to pass the time."""
    config, requests = scenario.config, scenario.requests
    if len(requests) > FEW_REQUESTS:
        return
    for (index, heir), (gone, other) in permutations(enumerate(requests), 2):
        more = len(other.prompt) + other.max_tokens
        merged = with_request(scenario, index, max_tokens=heir.max_tokens + more)
        yield with_config(
            evolve(merged, requests=merged.requests[:gone] + merged.requests[gone + 1 :]),
            max_model_len=config.max_model_len + more,
            num_blocks=config.num_blocks - (-more // config.block_size),
            max_batch_tokens=config.max_batch_tokens + (0 if config.chunked_prefill else more),
        )


def two_at_once(scenario: Scenario) -> Iterator[Scenario]:
    """Two changes that only work together, such as a shorter prompt and a smaller pool."""
    if len(scenario.requests) > FEW_REQUESTS:
        return
    for one, other in combinations(_nudges(scenario), 2):
        yield other(one(scenario))
    for fewer in fewer_requests(scenario):
        yield from lower_limits(fewer)


def _plainer_switches(record: Any) -> Iterator[Fields]:
    """For each field of a feature that is not off: off, and then part of the way there."""
    kind: type = type(record)
    for name, off in {each.name: each.off for each in switches(kind)}.items():
        value = getattr(record, name)
        if value == off:
            continue
        yield {name: off}
        if isinstance(value, tuple):
            yield from ({name: fewer} for fewer in _each_dropped(value))
        elif type(value) is type(off) is int:
            sign = 1 if value > off else -1
            yield from ({name: off + sign * way} for way in lower(abs(value - off), 1))


def _plainer_action(entry: Any) -> Iterator[Fields]:
    yield from _plainer_switches(entry)
    for name, value in attrs.asdict(entry, recurse=False).items():
        if type(value) is int:
            yield from ({name: smaller} for smaller in lower(value, 0))


def _each_dropped(entries: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
    return (entries[:index] + entries[index + 1 :] for index in range(len(entries)))


def _with_actions(scenario: Scenario, kind: str, entries: tuple[Any, ...]) -> Scenario:
    changes: Fields = {kind: entries}
    return evolve(scenario, **changes)


def _moving(first: int, to: int) -> Callable[[int], int]:
    return lambda step: step - (first - to) if step >= first else step


def _nudges(scenario: Scenario) -> list[Edit]:
    """Each limit, length and time, made smaller by one or by a block."""

    def limit(name: str) -> Edit:
        return lambda each: with_config(each, **{name: max(1, getattr(each.config, name) - 1)})

    def edit(index: int, **changes: Any) -> Edit:
        return lambda each: with_request(each, index, **changes)

    nudges = [limit(name) for name in LIMITS]
    for index, request in enumerate(scenario.requests):
        for cut in {1, scenario.config.block_size}:
            if len(request.prompt) > cut:
                nudges.append(edit(index, prompt=request.prompt[:-cut]))
            if request.max_tokens > cut:
                nudges.append(edit(index, max_tokens=request.max_tokens - cut))
        if request.arrives:
            nudges.append(edit(index, arrives=request.arrives - 1))
    return nudges
