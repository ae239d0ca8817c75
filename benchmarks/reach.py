"""Which statements of vLLM's scheduling code a default run reaches, over the built-in vLLM engines.

Run it in vLLM's environment: `python -m benchmarks.reach [--scenarios N]`. It counts the statements
in function bodies, but not docstrings. The stored scenarios of known defects are left out, so this
is the search's own reach. What is unreached is listed by function, the largest first.

A tracer would make the run several times slower. So each statement gets a mark before it as its
module is imported, and the marks are in shared memory, since scenarios run in forked processes.
"""

import argparse
import ast
import builtins
import mmap
import sys
import time
from collections import Counter
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import NamedTuple

from stepcheck.engines.target import Target
from stepcheck.run.sandbox import Sandbox
from stepcheck.search.budget import Searches
from stepcheck.search.harness import Harness
from stepcheck.search.settings import Settings

ENGINES = ("vllm", "vllm-offload", "vllm-nixl")
MODULES = (
    *("sched.scheduler", "sched.async_scheduler", "kv_cache_manager", "kv_cache_coordinator"),
    *("single_type_kv_cache_manager", "block_pool", "encoder_cache_manager"),
)
_MOST_STATEMENTS = 100_000


class Statement(NamedTuple):
    module: str
    function: str
    line: int


STATEMENTS: list[Statement] = []
REACHED = mmap.mmap(-1, _MOST_STATEMENTS)
"""A byte for each of `STATEMENTS`."""


def mark(node: ast.AST, module: str, path: tuple[str, ...] = (), in_a_body: bool = False) -> None:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        path, in_a_body = (*path, node.name), isinstance(node, ast.FunctionDef)
    for child in ast.iter_child_nodes(node):
        mark(child, module, path, in_a_body)
    for field, children in ast.iter_fields(node):
        if in_a_body and isinstance(children, list):
            marked: list[object] = []
            for child in children:
                if _counts(child):
                    marked += ast.parse(f"_reached[{len(STATEMENTS)}] = 1").body
                    STATEMENTS.append(Statement(module, ".".join(path), child.lineno))
                marked.append(child)
            setattr(node, field, marked)


def _counts(node: object) -> bool:
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_definition = isinstance(node, ast.FunctionDef | ast.ClassDef)
    return isinstance(node, ast.stmt) and not is_text and not is_definition


class MarkingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        tree = ast.parse(self.get_data(self.path))
        mark(tree, fullname)
        return compile(tree, self.path, "exec", dont_inherit=True)


class MarkingFinder:
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.removeprefix("vllm.v1.core.") not in MODULES:
            return None
        spec = PathFinder.find_spec(name, path)
        assert spec and spec.origin, name
        spec.loader = MarkingLoader(name, spec.origin)
        return spec


def report() -> None:
    unreached = [each for number, each in enumerate(STATEMENTS) if not REACHED[number]]
    missed = Counter(each.module for each in unreached)
    for module, count in Counter(each.module for each in STATEMENTS).items():
        print(f"{module:48} {count - missed[module]:5} of {count:5}")
    reached = len(STATEMENTS) - len(unreached)
    print(f"{reached:,} of {len(STATEMENTS):,} statements: {reached / len(STATEMENTS):.1%}")
    for function, count in Counter(each.function for each in unreached).most_common():
        lines = sorted(each.line for each in unreached if each.function == function)
        print(f"{count:5} {function}: lines", *lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=Settings().scenarios)
    settings = Settings(scenarios=parser.parse_args().scenarios, corpus=False)
    vars(builtins)["_reached"] = REACHED
    sys.meta_path.insert(0, MarkingFinder())
    for name in ENGINES:
        target = Target.named(name, Path.cwd())
        with Sandbox(target.engine) as sandbox:
            for _, search in Searches(Harness(target, sandbox), settings, time.time(), []).jobs():
                search()
        print(f"after {name}: {sum(REACHED[:]):,} statements", flush=True)
    report()


if __name__ == "__main__":
    main()
