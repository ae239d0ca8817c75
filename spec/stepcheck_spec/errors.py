"""Faults that are no verdict on an engine."""

import difflib
import traceback
from collections.abc import Iterable


class AdapterError(Exception):
    """The adapter's fault, not the engine's. It ends the run as a set-up error."""


def adapter_fault(doing: str, error: BaseException) -> AdapterError:
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith("<")]
    place = f" ({own[-1].filename}:{own[-1].lineno})" if own else ""
    return AdapterError(f"{doing} raised {type(error).__name__}: {error}{place}")


def unknown(what: str, name: object, choices: Iterable[str]) -> str:
    """Say that `name` is not one of `choices`, and suggest the nearest."""
    choices = sorted(map(str, choices))
    if nearest := difflib.get_close_matches(str(name).lower(), choices, n=1):
        return f"unknown {what} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {what} {name!r}; the choices are: {', '.join(choices) or 'none'}"
