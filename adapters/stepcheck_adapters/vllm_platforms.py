"""Keeps the platform plug-ins that are installed beside vLLM from loading.

vLLM loads every plug-in that it finds, and one for a platform then asks for its hardware. This must
run before vLLM is imported, which is when the platform is chosen.
"""

import os
from importlib.metadata import EntryPoint, entry_points

_CHOICE = "VLLM_PLUGINS"


def leave_platforms_out() -> None:
    """A choice that the user has made stands. Other packages' general plug-ins still load."""
    platforms = entry_points(group="vllm.platform_plugins")
    if not platforms or _CHOICE in os.environ:
        return
    vendors = set(map(_package, platforms))
    general = entry_points(group="vllm.general_plugins")
    kept = {each.name for each in general if _package(each) not in vendors} - platforms.names
    os.environ[_CHOICE] = ",".join(sorted(kept))


def _package(plug_in: EntryPoint) -> str:
    return plug_in.module.partition(".")[0]
