"""Reading and changing a scenario without knowing its features.

The shrinker wants "the same scenario without aborts", and a mutation wants "the same scenario,
three steps earlier". These functions answer from the marks on the records' fields (see
`stepcheck_spec.fields`), and look inside every nested record. So they already work for a feature
that is added tomorrow.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar, get_args

import attrs
from attrs import evolve

from stepcheck_spec.fields import step_fields, switches
from stepcheck_spec.records import Config, Feature
from stepcheck_spec.scenario import Scenario, ScriptedRequest

Record = TypeVar("Record", Scenario, ScriptedRequest, Config)
Retime = Callable[[int], int]


def with_config(scenario: Scenario, **changes: Any) -> Scenario:
    return evolve(scenario, config=evolve(scenario.config, **changes))


def with_request(scenario: Scenario, index: int, **changes: Any) -> Scenario:
    requests = list(scenario.requests)
    requests[index] = evolve(requests[index], **changes)
    return evolve(scenario, requests=requests)


def lower(value: int, least: int) -> list[int]:
    """The values to try in place of one, the boldest first. None is below `least`."""
    tries = (least, least + 1, value // 2, value * 3 // 4, value - 2, value - 1)
    return sorted({each for each in tries if least <= each < value})


def records_in(record: Any) -> Iterator[Any]:
    """A record, and every record within it."""
    yield record
    for name in _fields_with_records(_kind(record)):
        value = getattr(record, name)
        for inner in value if isinstance(value, tuple) else (value,):
            yield from records_in(inner)


def features_in(record: Any) -> set[str]:
    """The features of which some field is not off."""
    return _lent(record) ^ {
        switch.feature
        for each in records_in(record)
        for switch in switches(_kind(each))
        if switch.is_on(getattr(each, switch.name))
    }


def without(record: Record, *features: str) -> Record:
    """With every field of these features off."""
    lent = _lent(record)
    off = {*features} | lent if Feature.DISAGGREGATION in features else {*features} - lent

    def changes(each: Any) -> dict[str, Any]:
        new: dict[str, Any] = {}
        for switch in switches(_kind(each)):
            if switch.feature in off:
                new[switch.name] = switch.turned_off(
                    new.get(switch.name, getattr(each, switch.name))
                )
        return new

    changed: Record = _changed_throughout(record, changes)
    return changed


def steps_in(record: Any) -> Iterator[int]:
    """The steps before which something happens."""
    for each in records_in(record):
        for name in step_fields(_kind(each)):
            value = getattr(each, name)
            if value is not None:
                yield from value if isinstance(value, tuple) else (value,)


def retimed(record: Record, new: Retime) -> Record:
    """With all that happened before a step happening before `new(step)`."""

    def moved(value: Any) -> Any:
        if isinstance(value, tuple):
            return sorted(set(map(new, value)))
        return None if value is None else new(value)

    def changes(each: Any) -> dict[str, Any]:
        return {name: moved(getattr(each, name)) for name in step_fields(_kind(each))}

    changed: Record = _changed_throughout(record, changes)
    return changed


def actions_of(scenario: Scenario) -> dict[str, tuple[Any, ...]]:
    """The entries of each kind of action, by the name of its field."""
    return {name: getattr(scenario, name) for name, _, off, _ in switches(Scenario) if off == ()}


def step_of(action: Any) -> int:
    """An entry is a step, or a record that has one."""
    return action if isinstance(action, int) else min(steps_in(action))


def with_actions_between(scenario: Scenario, first: int, last: int) -> Scenario:
    """Without the actions, of any kind, that come before step `first` or after step `last`."""
    kept: dict[str, Any] = {
        kind: [entry for entry in entries if first <= step_of(entry) <= last]
        for kind, entries in actions_of(scenario).items()
    }
    return evolve(scenario, **kept)


def _lent(record: Any) -> set[str]:
    """Instances of prefill and decode are numbered with the fields of data-parallel ranks."""
    config = record.config if isinstance(record, Scenario) else record
    apart = isinstance(config, Config) and 0 < config.prefill_ranks < config.ranks
    return {Feature.DATA_PARALLEL} if apart else set()


def _changed_throughout(record: Any, changes: Callable[[Any], dict[str, Any]]) -> Any:
    within: dict[str, Any] = {}
    for name in _fields_with_records(_kind(record)):
        value = getattr(record, name)
        if isinstance(value, tuple):
            within[name] = [_changed_throughout(each, changes) for each in value]
        else:
            within[name] = _changed_throughout(value, changes)
    new = within | changes(record)
    return evolve(record, **new) if new else record


def _kind(record: object) -> type:
    return type(record)


@cache
def _fields_with_records(record: type) -> tuple[str, ...]:
    return tuple(
        field.name
        for field in attrs.fields(record)
        if any(
            isinstance(each, type) and attrs.has(each)
            for each in (field.type, *get_args(field.type))
        )
    )
