"""Cures for a defect in the middle of a long method, which no subclass could replace on its own.

A patch edits the text of one function of the installed engine, and swaps the function's code in
memory. So it also reaches subclasses, and whoever has imported the function by name. Nothing is
written, and nothing is undone: a cured engine only ever runs in a process of its own.
"""

import ast
import inspect
from collections.abc import Iterator
from functools import reduce
from importlib import import_module
from types import CodeType
from typing import ClassVar, NamedTuple

from stepcheck_spec.engine import Engine, Executor
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Config


class Patch(NamedTuple):
    """In `module:Class.method`, replace `old`, which must occur there exactly once, by `new`."""

    function: str
    old: str
    new: str


_APPLIED: set[Patch] = set()
_SOURCES: dict[str, str] = {}
"""Each patched module's text by now, so that two patches to one function add up."""


class Patched(Engine):
    """A mixin that applies the `patches` of all its classes, and then builds the engine."""

    patches: ClassVar[tuple[Patch, ...]] = ()

    def __init__(self, config: Config, executor: Executor) -> None:
        for base in type(self).__mro__:
            for patch in vars(base).get("patches", ()):
                apply(patch)
        super().__init__(config, executor)


def patching(*patches: Patch) -> type[Engine]:
    """A cure that consists of these patches."""
    return type("Cure", (Patched,), {"patches": patches})


def apply(patch: Patch) -> None:
    if patch in _APPLIED:
        return
    name, _, path = patch.function.partition(":")
    module = import_module(name)
    source = _SOURCES[name] = _edited(_SOURCES.get(name) or inspect.getsource(module), path, patch)
    function = inspect.unwrap(reduce(getattr, path.split("."), module))  # type: ignore[arg-type]
    function = getattr(function, "__func__", None) or getattr(function, "fget", function)
    whole = compile(source, function.__code__.co_filename, "exec", dont_inherit=True)
    function.__code__ = [code for code in _within(whole) if code.co_qualname == path][-1]
    _APPLIED.add(patch)


def _edited(source: str, path: str, patch: Patch) -> str:
    lines = source.splitlines(keepends=True)
    node: ast.AST | None = ast.parse(source)
    for name in path.split("."):
        named = [each for each in getattr(node, "body", ()) if getattr(each, "name", "") == name]
        node = named[-1] if named else None
    if isinstance(node, ast.FunctionDef):
        span = slice(node.lineno - 1, node.end_lineno)
        if (text := "".join(lines[span])).count(patch.old) == 1:
            lines[span] = [text.replace(patch.old, patch.new)]
            return "".join(lines)
    raise AdapterError(f"{patch.function} does not have this text exactly once: {patch.old!r}")


def _within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)
