"""A report that can be pasted into vLLM's tracker."""

from stepcheck.export import settings
from stepcheck.export.facts import BY_CLAUSE, IN_WORDS
from stepcheck.files.fences import fenced
from stepcheck_spec.cache_records import CacheKind
from stepcheck_spec.records import Config
from stepcheck_spec.rules.base import Violation

_LAYERS = {
    CacheKind.FULL: "full attention",
    CacheKind.WINDOW: "a sliding window of {}",
    CacheKind.CHUNK: "local attention in chunks of {}",
    CacheKind.STATE: "a Mamba state",
}


def write(
    release: str, config: Config, violation: Violation, story: str, script: str, said: str
) -> str:
    """`said` is what the script printed when it was run."""
    command = " \\\n    ".join(["vllm serve MODEL", *settings.flags(config)])
    if config.stop_tokens and not config.options.get("multiprocessing", True):
        command = (
            f"# In one process, as with LLM() and VLLM_ENABLE_V1_MULTIPROCESSING=0.\n{command}"
        )
    layers = [_LAYERS[each.kind].format(each.span) for each in config.caches]
    sections = [
        f"# [Bug]: {said.partition(': ')[2].rstrip('.')}",
        f"Expected: {IN_WORDS[BY_CLAUSE[violation.code]]}",
        f"Seen on {release}, at the real engine core on a CPU, with a made-up model. It has not "
        "been run on a GPU. It was found with stepcheck, which the script does not need.",
        _fenced("text", said),
        "## Settings",
        _fenced("sh", command),
        f"The model's layers have: {', '.join(layers or [_LAYERS[CacheKind.FULL]])}.",
        "## What happens",
        _fenced("text", story),
        "## To reproduce",
        "Run this with Python. It exits with 1 while the bug is there, and with 0 once it is gone.",
        _fenced("python", script),
    ]
    return "\n\n".join(sections) + "\n"


def _fenced(language: str, text: str) -> str:
    return fenced(language, text.rstrip())
