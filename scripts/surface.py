"""Rewrite tests/compatibility/surface.txt: what the user docs show, with a line for each thing.

A program that follows the released docs must keep working, and everything else may change. So the
names here are listed by hand from the docs, and not taken from a module's `__all__`. Flags, rules
and engines are read from the code, since the docs show them all. Two tests in tests/compatibility
hold the result to the docs, one in each direction.
"""

import ast
import inspect
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from attrs import fields_dict

from stepcheck import plugin
from stepcheck.cli.main import main
from stepcheck.engines.registry import BUILT_IN
from stepcheck_spec.features.catalogue import ACTIONS, NOTICES
from stepcheck_spec.records import Feature, Finish, Kind
from stepcheck_spec.rules.catalogue import RULES

ROOT = Path(__file__).resolve().parent.parent
PINNED = ROOT / "tests" / "compatibility" / "surface.txt"

SHOWN = {
    "stepcheck": {
        "AdapterError": "",
        "Batch": "",
        "Cache": "",
        "Config": "",
        "Counters": "",
        "Engine": (
            "abort close config executor fit largest_request pause profile reset_cache resume "
            "step submit weigh"
        ),
        "Exclusion": "",
        "Executor": "collective newest_token poll run synced transfer",
        "InputError": "",
        "Item": "",
        "Known": "",
        "Lockstep": "group run",
        "Output": "",
        "Profile": "",
        "Request": "",
        "Row": "",
        "Rule": (
            "config exercised exercised_when fail id needs on_abort on_batch on_collective "
            "on_step on_submit step_number strains"
        ),
        "Sampled": "",
        "Scenario": "",
        "ScriptedRequest": "",
        "Shape": "",
        "State": "",
        "Step": "",
        "Table": "",
        "Transfer": "",
        "Vote": "",
        "check": "",
        "load_scenario": "",
    },
    "stepcheck.recording.vllm": {"Recorder": "", "Recording": ""},
    "stepcheck.run.history": {
        "Answer": "aborted finish tokens",
        "PlayedStep": "batches excluded free_blocks number outputs rows",
        "Run": "events exercised known requests scenario steps waived",
    },
    "stepcheck.strategies": {"scenarios": ""},
    "stepcheck.suite": {"*": ""},
    "stepcheck_adapters.nano_vllm": {"NanoVLLM": "llm profile sequences"},
    "stepcheck_adapters.reference": {"Reference": "policy profile"},
    "stepcheck_adapters.sglang": {"SGLang": "profile scheduler_cls"},
    "stepcheck_adapters.transformers": {"Transformers": "scheduler_cls"},
    "stepcheck_adapters.vllm": {
        "VLLM": "additional_config async_scheduler_cls configure profile runner_output "
        "scheduler_cls",
        "VLLMNixl": "",
        "VLLMOffload": "common_options connector kv_transfer_config",
    },
    "stepcheck_kernels": {
        "RaggedBatch": "build",
        "copy_blocks": "",
        "paged_attention": "",
        "write_kv": "",
    },
    "stepcheck_reference": {
        "Collective": "all_gather",
        "Mixed": "",
        "Phased": "",
        "Plan": "admit continue_prefills decode has_decode has_prefill",
        "Scheduler": "idle step submit",
        "Static": "",
        "agree_on_kind": "",
        "by_priority": "",
        "first_come": "",
        "shortest_prompt": "",
    },
    "stepcheck_reference.torch": {
        "Llama": "dense_logits",
        "ModelConfig": "",
        "ModelError": "",
        "Sampling": "",
        "TorchExecutor": "newest_token run warm_up",
        "load_model": "",
        "random_model": "",
    },
    "stepcheck_reference.torch.distributed": {"Group": "rank", "RankError": "", "join": ""},
    "stepcheck_reference.torch.llm": {
        "Completion": "finish prompt prompt_tokens text token_ids",
        "FitError": "",
        "LLM": "as_completed generate scheduler stream",
        "Limits": "",
    },
}
"""For each module, the names that the docs show, and for a class the members that they show."""

NEVER_BUILT = {"Collective", "FitError", "Llama", "ModelConfig", "RaggedBatch"}
"""The docs name these classes, and never call them. So their parameters are free to change."""
NEVER_NAMED = {
    "Answer": "run.requests[id]",
    "Completion": "completion",
    "Group": "group",
    "Plan": "plan",
    "PlayedStep": "run.steps[number]",
    "Run": "run",
}
"""The docs use these objects, as spelled here, and never their class. So that may be renamed."""
UNSHOWN_PARAMETERS = {
    "LLM.as_completed": {"progress"},
    "LLM.stream": {"progress"},
    "TorchExecutor.warm_up": {"rank"},
    "Plan.admit": {"gate"},
    "RaggedBatch.build": {"device"},
    "Scheduler": {"peers"},
    "Shape": {"load"},
    "join": {"device", "init_method"},
    "paged_attention": {"scale"},
}
NEED_THEIR_ENGINE = {
    *("NanoVLLM", "SGLang", "Transformers"),
    *("Recorder", "Recording", "VLLM", "VLLMNixl", "VLLMOffload"),
}
"""These cannot be imported where their engine is not installed, so their source is parsed."""


def _parameters(function: Any, name: str) -> str:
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
        if each.name not in UNSHOWN_PARAMETERS.get(name, ())
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def _attributes(definition: ast.ClassDef) -> set[str]:
    """What a class declares in its body, and what its methods assign to `self`."""
    statements = (each for each in definition.body if isinstance(each, ast.Assign | ast.AnnAssign))
    in_the_body = {
        node.id
        for statement in statements
        for node in ast.walk(statement)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    }
    assigned = (
        node
        for node in ast.walk(definition)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    )
    return in_the_body | {node.attr for node in assigned if ast.unparse(node.value) == "self"}


def _parsed_class(module: str, name: str) -> ast.ClassDef:
    """The class that this module defines or imports under this name, without running either."""
    [path] = ROOT.glob(f"*/{module.partition('.')[0]}")
    path = path.parent.joinpath(*module.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ClassDef) and node.name == name:
            return node
        if isinstance(node, ast.ImportFrom) and name in (each.name for each in node.names):
            return _parsed_class(str(node.module), name)
    raise LookupError(f"the docs show {module}.{name}, which is gone")


def _attribute(definition: ast.ClassDef, member: str) -> str:
    for node in definition.body:
        if isinstance(node, ast.FunctionDef) and node.name == member:
            return f"{member}({', '.join(each.arg for each in node.args.args)})"
    if member not in _attributes(definition):
        raise LookupError(f"the docs show {definition.name}.{member}, which is gone")
    return member


def _member(kind: type, member: str) -> str:
    if not hasattr(kind, member):  # Only an instance has it.
        [definition] = ast.parse(inspect.getsource(kind)).body
        assert isinstance(definition, ast.ClassDef)
        return _attribute(definition, member)
    found = getattr(kind, member)
    if inspect.isroutine(found):
        return member + _parameters(found, f"{kind.__name__}.{member}")
    return member


def _describe(module: str, name: str, members: list[str]) -> Iterator[str]:
    if name == "*":
        import_module(module)
        yield f"{module}.*"
    elif name in NEED_THEIR_ENGINE:
        definition = _parsed_class(module, name)
        yield f"{module}.{name}"
        yield from (f"{module}.{name}.{_attribute(definition, each)}" for each in members)
    elif name in NEVER_NAMED:
        kind = getattr(import_module(module), name)
        yield from (f"{NEVER_NAMED[name]}.{_member(kind, each)}" for each in members)
    else:
        value = getattr(import_module(module), name)
        yield f"{module}.{name}" + ("" if name in NEVER_BUILT else _parameters(value, name))
        yield from (f"{module}.{name}.{_member(value, each)}" for each in members)


class _Flags(list[str]):
    """Stands in for pytest's parser."""

    def getgroup(self, *names: str) -> "_Flags":
        return self

    def addoption(self, name: str, *rest: object, **settings: object) -> None:
        self.append(f"pytest {name}")

    addini = addoption


def _command_lines() -> Iterator[str]:
    flags: Any = _Flags()
    plugin.pytest_addoption(flags)
    yield from flags
    for name, command in main.commands.items():
        yield f"stepcheck {name}"
        words = (word for each in command.params for word in each.opts + each.secondary_opts)
        yield from (f"stepcheck {name} {word}" for word in words if word.startswith("-"))


def current_surface() -> str:
    lines = [f"engine {name}" for name in BUILT_IN]
    lines += [f"rule {id}: {', '.join(rule.clauses)}" for id, rule in RULES.items()]
    # The docs give these as strings, and never show the enums.
    for enum in Feature, Finish, Kind:
        lines += [f"{enum.__name__.lower()} {value}" for value in enum]
    # A rule hears each action and notice through a hook that `Rule` need not define.
    heard: list[Any] = [*ACTIONS, *NOTICES]
    lines += [f"hook on_{each.name}({', '.join(fields_dict(each))})" for each in heard]
    lines += _command_lines()
    for module, names in SHOWN.items():
        for name, members in names.items():
            lines += _describe(module, name, members.split())
    return "".join(f"{line}\n" for line in lines)


if __name__ == "__main__":
    PINNED.write_text(current_surface())
