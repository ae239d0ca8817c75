"""Tell an adapter that does not match the installed engine from an engine that crashes."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from stepcheck_spec.errors import AdapterError


@contextmanager
def importing(package: str, tested_version: str) -> Iterator[None]:
    """Wrap an engine's imports, so that a failure says how to get an engine that works."""
    remedy = (
        f"In a checkout of stepcheck, `scripts/engine-env {package} {tested_version}` builds an "
        "environment that has it and needs no GPU."
    )
    if find_spec(package) is None:
        raise AdapterError(f"{package} is not installed. {remedy}")
    try:
        yield
    except ImportError as error:
        raise AdapterError(
            f"The installed {package} cannot be used: {error}. "
            f"Version {tested_version} is known to work. {remedy}"
        ) from error


@contextmanager
def calling(engine: str) -> Iterator[None]:
    """Turn API drift into an `AdapterError`, and let the engine's own exceptions pass.

    Python raises for a missing name or a wrong signature in the caller's frame. So it is drift
    when the innermost frame is an adapter's, or when one of its stand-ins lacks an attribute.
    """
    try:
        yield
    except (AttributeError, TypeError, ImportError) as error:
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        modules = frame.f_globals.get("__name__", ""), type(getattr(error, "obj", None)).__module__
        if any(module.startswith(f"{__package__}.") for module in modules):
            raise AdapterError(f"The adapter does not match {engine}: {error}") from error
        raise
