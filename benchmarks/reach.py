"""Which statements of vLLM's scheduling code a default run reaches, over the built-in vLLM engines.

Run it in vLLM's environment: `python -m benchmarks.reach [--scenarios N]`. It counts the statements
in function bodies, but not docstrings. The stored scenarios of known defects are left out, so this
is the search's own reach. What is unreached is listed by function, the largest first.
"""

import argparse
import ast
import mmap
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import FrameType
from typing import Any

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
_FUNCTIONS_LISTED = 60


class Tracer:
    """Marks lines in shared memory, since scenarios are played in forked processes."""

    def __init__(self, files: list[str]) -> None:
        self.reached = {file: mmap.mmap(-1, Path(file).stat().st_size) for file in files}

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        if (reached := self.reached.get(frame.f_code.co_filename)) is None:
            return None

        def note(frame: FrameType, event: str, argument: object) -> Any:
            reached[frame.f_lineno] = 1
            return note

        return note


def statements(file: str) -> Iterator[tuple[str, range]]:
    """Each with its function, and with the lines of its own, which a compound one begins with."""

    def within(
        node: ast.AST, path: tuple[str, ...], in_a_body: bool
    ) -> Iterator[tuple[str, range]]:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.FunctionDef | ast.ClassDef):
                yield from within(child, (*path, child.name), isinstance(child, ast.FunctionDef))
                continue
            is_text = isinstance(child, ast.Expr) and isinstance(child.value, ast.Constant)
            if in_a_body and isinstance(child, ast.stmt) and not is_text:
                body = getattr(child, "body", None)
                last = max(child.lineno, body[0].lineno - 1) if body else child.end_lineno
                yield ".".join(path), range(child.lineno, (last or child.lineno) + 1)
            yield from within(child, path, in_a_body)

    return within(ast.parse(Path(file).read_bytes()), (), False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=Settings().scenarios)
    settings = Settings(scenarios=parser.parse_args().scenarios, corpus=False)
    targets = [Target.named(name, Path.cwd()) for name in ENGINES]
    files = [str(import_module(f"vllm.v1.core.{name}").__file__) for name in MODULES]
    tracer = Tracer(files)
    os.register_at_fork(after_in_child=lambda: sys.settrace(tracer))
    for target in targets:
        with Sandbox(target.engine) as sandbox:
            for _, search in Searches(Harness(target, sandbox), settings, time.time(), []).jobs():
                search()
    total, unreached = 0, Counter[str]()
    for file in files:
        found = list(statements(file))
        missed = [
            name for name, lines in found if not any(tracer.reached[file][lines.start : lines.stop])
        ]
        print(f"{Path(file).name:36} {len(found) - len(missed):5} of {len(found):5}")
        total += len(found)
        unreached.update(missed)
    print(
        f"{total - unreached.total():,} of {total:,} statements: "
        f"{1 - unreached.total() / total:.1%}"
    )
    for name, count in unreached.most_common(_FUNCTIONS_LISTED):
        print(f"{count:5} {name}")


if __name__ == "__main__":
    main()
