"""Ask the installed vLLM what it takes, so that nothing depends on its version number."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import vllm

RELEASE = f"vLLM {vllm.__version__}"


@functools.cache
def keywords(constructor: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(constructor).parameters)


def construct(constructor: Callable[..., Any], **arguments: Any) -> Any:
    """Call `constructor` with those of the arguments that it has in this release."""
    known = keywords(constructor)
    return constructor(**{name: value for name, value in arguments.items() if name in known})
