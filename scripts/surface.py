"""Rewrite tests/compatibility/surface.txt: all that users may rely on, a line for each thing."""

import inspect
from collections.abc import Iterator
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import Any

import attrs

from stepcheck import plugin
from stepcheck.cli.main import main
from stepcheck.engines.registry import BUILT_IN
from stepcheck_spec.rules.catalogue import RULES

PINNED = Path(__file__).resolve().parent.parent / "tests" / "compatibility" / "surface.txt"
MODULES = {
    "stepcheck": None,
    "stepcheck_adapters.reference": ["PhasedReference", "Reference", "StaticReference"],
    "stepcheck_kernels": None,
    "stepcheck_reference": None,
    "stepcheck_reference.torch": None,
    "stepcheck_reference.torch.distributed": ["RankError", "join"],
    "stepcheck_reference.torch.llm": ["LLM", "Completion", "FitError", "Limits"],
}
"""With None, a module's `__all__`."""
INTERNAL = ".Plan(", ".Plan.exclusions(", ".Llama(", ".Llama.hidden_states("
"""Users are handed these objects, and neither build nor drive them."""


def _parameters(function: Any) -> str:
    """Their names, their order and which are optional. Annotations are free to change."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return ""
    plain = [
        each.replace(
            annotation=each.empty, default=each.empty if each.default is each.empty else ...
        )
        for each in signature.parameters.values()
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def _describe(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, type) and issubclass(value, Enum):
        yield from (f"{name}.{each.name} = {each.value}" for each in value)
        return
    yield name + _parameters(value)
    fields = attrs.fields_dict(value) if isinstance(value, type) and attrs.has(value) else {}
    for member in sorted(vars(value)) if isinstance(value, type) else ():
        if not member.startswith("_") and member not in fields:
            found = getattr(value, member)
            yield f"{name}.{member}{_parameters(found) if inspect.isroutine(found) else ''}"


class _Flags(list[str]):
    """Stands in for pytest's parser."""

    def getgroup(self, *names: str) -> "_Flags":
        return self

    def addoption(self, name: str, *rest: object, **settings: object) -> None:
        self.append(f"pytest {name}")

    addini = addoption


def current_surface() -> str:
    lines = [f"engine {name} = {target}" for name, target in BUILT_IN.items()]
    lines += [f"rule {id}: {', '.join(rule.clauses)}" for id, rule in RULES.items()]
    flags: Any = _Flags()
    plugin.pytest_addoption(flags)
    lines += flags
    for name, command in main.commands.items():
        words = [word for each in command.params for word in each.opts + each.secondary_opts]
        lines += [f"stepcheck {name} {word}" for word in words or [""]]
    for home, names in MODULES.items():
        module = import_module(home)
        for name in names or module.__all__:
            lines += _describe(f"{home}.{name}", getattr(module, name))
    public = (line for line in lines if not any(part in line for part in INTERNAL))
    return "".join(f"{line.strip()}\n" for line in public)


if __name__ == "__main__":
    PINNED.write_text(current_surface())
