"""Lists the mutants of the reference, in memory."""

import ast
from collections import Counter
from collections.abc import Iterator
from itertools import takewhile
from operator import eq

import libcst as cst
from attrs import evolve, frozen
from libcst import matchers

from benchmarks.faults.patch import patched_engine, source_of
from benchmarks.mutants.operators import replacements
from stepcheck_adapters.reference import PhasedReference, Reference, StaticReference
from stepcheck_spec.engine import Engine

MODULES = ("scheduler", "plan", "queues", "state", "cache", "blocks", "policies", "votes")

_EVERY_VARIANT = (Reference, PhasedReference, StaticReference)
_VARIANTS: dict[str, tuple[type[Engine], ...]] = {
    "Mixed": (Reference,),
    "agree_on_kind": (Reference, StaticReference),
    "Phased": (PhasedReference,),
    "vote": (PhasedReference,),
    "Static": (StaticReference,),
}
_ALIAS = matchers.AnnAssign(annotation=matchers.Annotation(matchers.Name("TypeAlias")))
_TIMEOUT = 1

_Path = tuple[cst.CSTNode, ...]


@frozen
class Mutant:
    module: str
    scope: str
    """The class and the function that it is in."""
    change: str
    operators: str
    """`mutmut` or `added`."""
    source: str

    @property
    def name(self) -> str:
        """It has no line number, so it lasts until the changed line itself is edited."""
        return f"{self.module}:{self.scope}: {self.change}"

    @property
    def hosts(self) -> tuple[type[Engine], ...]:
        """The adapters of the reference that run the changed code, the main one first."""
        return _VARIANTS.get(self.scope.partition(".")[0], _EVERY_VARIANT)

    def engine(self, host: type[Engine]) -> type[Engine]:
        engine = patched_engine(host, {f"stepcheck_reference.{self.module}": self.source})
        engine.profile = evolve(engine.profile, timeout=_TIMEOUT)
        return engine


def mutants() -> Iterator[Mutant]:
    for module in MODULES:
        yield from mutants_of(module, source_of(f"stepcheck_reference.{module}"))


def mutants_of(module: str, source: str) -> Iterator[Mutant]:
    tree = cst.parse_module(source)
    original = _normal(source)
    seen, names = {original}, Counter[str]()
    for node, path in _nodes(tree, ()):
        for operators, replacement in replacements(node):
            changed = cst.ensure_type(tree.deep_replace(node, replacement), cst.Module)
            mutated = _normal(changed.code)
            if mutated in seen:
                continue
            seen.add(mutated)
            mutant = Mutant(module, _scope(path), _change(original, mutated), operators, mutated)
            names[mutant.name] += 1
            nth = names[mutant.name]
            yield mutant if nth == 1 else evolve(mutant, change=f"{mutant.change} ({nth})")


def _nodes(node: cst.CSTNode, path: _Path) -> Iterator[tuple[cst.CSTNode, _Path]]:
    """Each node that runs, with its ancestors. No operator applies to a docstring."""
    if isinstance(node, cst.Annotation) or matchers.matches(node, _ALIAS):
        return
    yield node, path
    for child in node.children:
        yield from _nodes(child, (*path, node))


def _scope(path: _Path) -> str:
    names = [node.name.value for node in path if isinstance(node, cst.ClassDef | cst.FunctionDef)]
    return ".".join(names)


def _normal(source: str) -> str:
    """One statement to a line, whatever the formatter did."""
    return ast.unparse(ast.parse(source))


def _change(original: str, mutated: str) -> str:
    """The changed line, in the notation of a word diff: `a [-<-]{+<=+} b`."""
    lines = zip(original.splitlines(), mutated.splitlines(), strict=True)
    [(old, new)] = [(old.split(), new.split()) for old, new in lines if old != new]
    start = _common(old, new)
    end = _common(old[start:][::-1], new[start:][::-1])
    removed, added = (" ".join(words[start : len(words) - end]) for words in (old, new))
    edit = (removed and f"[-{removed}-]") + (added and f"{{+{added}+}}")
    return " ".join([*old[:start], edit, *old[len(old) - end :]])


def _common(first: list[str], second: list[str]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))
