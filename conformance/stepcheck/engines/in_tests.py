"""The target for an engine that a user's own test names.

Such a test passes its adapter class to `scenarios` and to `check`, once for each example. Both need
the same `Target`, held to the project's rules, and neither should read pyproject.toml every time.
"""

from pathlib import Path

from stepcheck.engines.project_rules import held_to, listed_rules
from stepcheck.engines.registry import find_engine
from stepcheck.engines.secrets import masked
from stepcheck.engines.target import Target
from stepcheck.files.errors import InputError
from stepcheck_spec.engine import Engine

_TARGETS: dict[tuple[type[Engine] | str, Path], Target] = {}


def target_for(engine: type[Engine] | str) -> Target:
    """`engine` is an adapter class, or a name as `--engine` takes it."""
    is_adapter = isinstance(engine, type) and issubclass(engine, Engine)
    if not is_adapter and not isinstance(engine, str):
        raise InputError(
            f"expected a subclass of stepcheck.Engine or an engine's name, not {engine!r:.80}"
        )
    key = engine, Path.cwd()
    if key not in _TARGETS:
        _TARGETS[key] = _target_in_project(*key)
    return _TARGETS[key]


def _target_in_project(engine: type[Engine] | str, start: Path) -> Target:
    """It is not guarded, so that a debugger can follow all of it."""
    if isinstance(engine, str):
        return Target(masked(engine), held_to(find_engine(engine, start), listed_rules(start)))
    return Target(engine.__name__, held_to(engine, listed_rules(start)))
