"""Counts what a Python object holds, by the attribute that holds it.

A total would say that an engine grows, but not where. So each entry of a container is counted under
the nearest attribute on the way to it, such as `BlockPool._block_of`. Classes, modules and
functions are shared with everything else in the process, and are not followed.
"""

import gc
from collections import Counter, deque
from collections.abc import Iterator
from logging import Logger
from types import BuiltinFunctionType, FrameType, FunctionType, MemberDescriptorType, ModuleType

_CONTAINERS = (dict, list, set, frozenset, tuple, deque)
_PASSED_OVER = (
    *(type, ModuleType, FunctionType, BuiltinFunctionType, FrameType, Logger),
    *(str, bytes, int, float, type(None)),
)


def census(root: object, apart_from: type) -> dict[str, int]:
    counts: Counter[str] = Counter()
    seen, queue = {id(root): root}, deque([("", root)])
    while queue:
        place, value = queue.popleft()
        if issubclass(type(value), _CONTAINERS):
            if getattr(value, "maxlen", None) is not None:
                continue  # It cannot grow for ever.
            counts[place] += len(value)  # type: ignore[arg-type]
        for inner_place, inner in _held_by(value, place):
            if id(inner) not in seen and not issubclass(type(inner), (apart_from, *_PASSED_OVER)):
                seen[id(inner)] = inner
                queue.append((inner_place, inner))
    return dict(counts)


def _held_by(value: object, place: str) -> Iterator[tuple[str, object]]:
    """It asks the garbage collector, and so runs none of the engine's own code."""
    kind = type(value)
    names: dict[int, str] = {}
    try:
        attributes = object.__getattribute__(value, "__dict__") if kind.__dictoffset__ else {}
    except AttributeError:  # A type in C may have one and not show it, as asyncio's tasks do.
        attributes = {}
    for base in kind.__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if isinstance(slot, MemberDescriptorType):
                names[id(getattr(value, name, None))] = name
    yield from ((f"{kind.__name__}.{name}", each) for name, each in attributes.items())
    for each in gc.get_referents(value):
        if each is not attributes:
            yield f"{kind.__name__}.{names[id(each)]}" if id(each) in names else place, each
