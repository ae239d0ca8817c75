"""Import the nano-vllm at hand, and start its real engine without a device."""

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from traceback import extract_tb, walk_tb
from typing import Any
from unittest.mock import patch

from stepcheck_adapters.nano_vllm.stand_ins import HEAD, standing_in
from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import Config

if find_spec("nanovllm") is None:
    raise AdapterError(
        "nanovllm is not importable. Run this in a checkout of nano-vllm or of a fork, or put one "
        "on PYTHONPATH. It need not be installed."
    )
if find_spec("xxhash") is None:
    raise AdapterError("nano-vllm hashes its blocks with xxhash: pip install xxhash")
if "nanovllm.engine.model_runner" in sys.modules:
    raise AdapterError(f"Import {__package__} before nanovllm, to keep it off the GPU.")


def not_understood(what: str) -> AdapterError:
    return AdapterError(f"The adapter does not understand this nanovllm: {what}")


def _describe(error: Exception) -> str:
    place = extract_tb(error.__traceback__)[-1]
    return f"{error!r} ({place.filename}:{place.lineno})"


try:
    with standing_in(strict=False):
        _engine_module = import_module("nanovllm.engine.llm_engine")
        _LLMEngine, _ModelRunner = _engine_module.LLMEngine, _engine_module.ModelRunner
        _SETTINGS = {field.name for field in dataclasses.fields(_engine_module.Config)}
        Sequence = import_module("nanovllm.engine.sequence").Sequence
        SamplingParams = import_module("nanovllm.sampling_params").SamplingParams
        get_context = import_module("nanovllm.utils.context").get_context
        ParallelLMHead = import_module(HEAD).ParallelLMHead
except Exception as error:
    raise not_understood(f"importing it raised {_describe(error)}") from error

CHUNKING_SWITCHES = _SETTINGS & {"chunked_prefill", "enable_chunked_prefill", "use_chunked_prefill"}
PREFIX_SWITCHES = _SETTINGS & {"enable_prefix_caching", "enable_prefix_cache", "prefix_caching"}


def start(config: Config) -> Any:
    """The real `LLMEngine`. Its runner has no model yet."""
    settings = {
        "max_num_batched_tokens": config.max_batch_tokens,
        "max_num_seqs": config.max_batch_requests,
        "max_model_len": config.max_model_len,
        "enforce_eager": True,
        **dict.fromkeys(CHUNKING_SWITCHES, config.chunked_prefill),
        **dict.fromkeys(PREFIX_SWITCHES, config.prefix_cache),
        **config.options,
    }
    if lacking := settings.keys() - _SETTINGS:
        raise not_understood(f"its Config has no {', '.join(sorted(lacking))}")
    try:
        with standing_in(strict=False), _sized(config):
            return _LLMEngine(str(Path(__file__).parent), **settings)
    except Exception as error:
        raise not_understood(f"with {config}, start-up raised {_describe(error)}") from error


@contextmanager
def _sized(config: Config) -> Iterator[None]:
    """Set the pool's size and that of a block, which only flash attention needs to be 256."""

    class Runner(_ModelRunner):  # type: ignore[misc, valid-type]
        def __init__(self, settings: Any, *arguments: object, **keywords: object) -> None:
            settings.kvcache_block_size = Sequence.block_size = config.block_size
            settings.num_kvcache_blocks = config.num_blocks
            super().__init__(settings, *arguments, **keywords)

        def _needs_a_device(self, *arguments: object, **keywords: object) -> None:
            pass

        warmup_model = allocate_kv_cache = _needs_a_device

    with patch.object(_engine_module, "ModelRunner", Runner):
        yield


@contextmanager
def running() -> Iterator[None]:
    """Let the engine's own exceptions pass, but not those that a stand-in may have caused."""
    try:
        with standing_in(strict=True):
            yield
    except (AttributeError, TypeError, ImportError, ValueError) as error:
        if _is_the_scheduler_s(error):
            raise
        raise not_understood(f"it raised {_describe(error)}") from error


def _is_the_scheduler_s(error: Exception) -> bool:
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    modules = frames[-1].f_globals["__name__"], type(getattr(error, "obj", None)).__module__
    if any(module.startswith(f"{__package__}.") for module in modules):
        return False
    owners = (type(frame.f_locals.get("self")) for frame in frames)
    return any("Scheduler" in base.__name__ for owner in owners for base in owner.__mro__)


@contextmanager
def new_sequences() -> Iterator[list[Any]]:
    """`add_request` does not say which sequence it made."""
    made, initialize = [], Sequence.__init__

    def noted(sequence: Any, *arguments: object, **keywords: object) -> None:
        made.append(sequence)
        initialize(sequence, *arguments, **keywords)

    with patch.object(Sequence, "__init__", noted):
        yield made
