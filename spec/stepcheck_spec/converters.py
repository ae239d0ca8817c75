"""Converters that give a record its own, unchanging copy of what it was passed."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from attrs import fields

from stepcheck_spec.errors import AdapterError

K = TypeVar("K")
V = TypeVar("V")


class FrozenDict(dict[K, V]):
    """A dict that cannot change. Unlike a mapping proxy, it pickles and hashes."""

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("a record does not change; make a new one with attrs.evolve")

    __setitem__ = __delitem__ = __ior__ = _refuse
    clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def setters(record: type) -> tuple[Callable[[Any, Any], None], ...]:
    """For a frozen class's own `__init__`: what sets each field."""
    return tuple(getattr(record, field.name).__set__ for field in fields(record))


def mapping(values: Mapping[str, Any]) -> FrozenDict[str, Any]:
    return FrozenDict(values)


def sequence(values: Iterable[Any]) -> tuple[Any, ...]:
    """Copy a list, a range, a numpy array or a tensor. A tuple is shared."""
    if type(values) is tuple:
        return values
    if hasattr(values, "tolist"):
        values = values.tolist()
    if not hasattr(values, "__iter__") and not hasattr(values, "__getitem__"):
        raise AdapterError(f"a record was given {values!r} where it takes a sequence")
    return tuple(values)


def number(value: Any) -> Any:
    """An element of an array or a tensor, as a Python number that cannot change or overflow."""
    return value.tolist() if hasattr(value, "tolist") else value


def plain_values(values: Mapping[str, Any]) -> FrozenDict[str, Any]:
    """Each value as a Python scalar, or as a tuple of those."""
    if type(values) is FrozenDict and not values:
        return values
    plain = {name: number(value) for name, value in values.items()}
    return FrozenDict({name: tuple(v) if isinstance(v, list) else v for name, v in plain.items()})


def optional_sequence(values: Iterable[Any] | None) -> tuple[Any, ...] | None:
    return None if values is None else sequence(values)


def optional_numbers(values: Iterable[Any] | None) -> tuple[Any, ...] | None:
    return None if values is None else tuple(map(number, sequence(values)))


def pairs(values: Iterable[Iterable[int]]) -> tuple[Any, ...]:
    return tuple(map(sequence, sequence(values)))


def truths(values: Iterable[object]) -> tuple[bool, ...]:
    return tuple(map(bool, sequence(values)))


def names(values: Iterable[str]) -> frozenset[str]:
    return frozenset([values] if isinstance(values, str) else values)
