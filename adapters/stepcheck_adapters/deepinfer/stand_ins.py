"""The modules that DeepInfer's loop imports, but that need a GPU, a model or Python 3.12."""

import itertools
import logging
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn, TypeVar

import numpy as np

from stepcheck_spec.errors import AdapterError
from stepcheck_spec.records import TOKEN_IDS

T = TypeVar("T")

VOCABULARY = TOKEN_IDS.stop + 1
"""DeepInfer pads drafts with its last id, which is thus none of the suite's."""
EOS = 1
"""No prompt holds it, and the suite's model never samples it."""

envs = SimpleNamespace(
    DEEPINFER_ACCELERATOR="nvidia",
    DEEPINFER_ENABLE_MTP_VARLEN=False,
    DEEPINFER_NUM_STATE_SLOTS_RATIO=1.2,
    DEEPINFER_PREFILL_ANY_ATTEMPT_INTERVAL=100,
    DEEPINFER_PREFILL_ATTEMPT_INTERVAL=70,
    DEEPINFER_PREFILL_MAX_SUM_SEQLEN_K=None,
    DEEPINFER_PROFILE_HTTP_ENABLE=False,
    DEEPINFER_USE_MULTIMODAL_POOL=False,
    DEEPINFER_USE_NEXTN_DECODE=5,
    DEEPINFER_YOCO_PREFILL_KEEP_TOKENS=0,
    DEEPINFER_YOCO_PREFILL_TRUNCATION_MODE="off",
    DEEPINFER_ZERO_OVERHEAD_SCHEDULING=True,
)
"""DeepInfer's settings, at its defaults until an engine is built."""

groups = SimpleNamespace(context_parallel_group=lambda: SimpleNamespace(size=lambda: 1))
"""The process groups of the rank that is being built."""


def nothing(*arguments: object, **keywords: object) -> None:
    """There is no device to set up or wait for."""


class Idle:
    """A timer, a CUDA event or a logger of statistics, with nothing to measure."""

    __init__ = __enter__ = __exit__ = add_time = close = flush_out = synchronize = nothing

    def record(self, *arguments: object) -> "Idle":
        return self

    def __call__(self, function: T) -> T:
        return function


def _correct_lengths(lengths: Any, queries: Any, remap: Any, accepted: Any, nextn: int) -> None:
    """The kernel that takes back the drafts in flight that were rejected."""
    lengths += queries - np.where(remap < 0, 0, nextn - accepted[remap])


def _modules() -> dict[str, dict[str, Any]]:
    """What each replaced module of `deepinfer` offers."""
    return {
        "environ": {"envs": envs, "DEFAULT_PREFILL_MAX_SUM_SEQLEN_K": 2**30},
        "engine.arg_utils": {},
        "engine.profile_server": {},
        "engine.stats_logger": {"StatsLogger": Idle},
        "hugging_face": {"get_hf_tokenizer": lambda *_, **__: SimpleNamespace(eos_token_id=EOS)},
        "logger": {"init_logger": logging.getLogger},
        "model_config_loader": {
            "load_model_config": lambda model: SimpleNamespace(
                architecture=None, gpt=SimpleNamespace(vocab_size=VOCABULARY)
            )
        },
        "model_executor.layers.mtp_info_pool": {
            "get_nextn_pad_token_ids": lambda size: [size - 1] * envs.DEEPINFER_USE_NEXTN_DECODE
        },
        "model_executor.layers.tilelang_ops.compute_seqlens_k_zos": {
            "compute_seqlens_k_zos": _correct_lengths
        },
        "model_executor.layers.tilelang_ops.schedule_mtp_varlen": {},
        "model_executor.model_loader": {"_get_model_architecture": nothing},
        "model_executor.model_metadata_utils": {"ModelMetadata": nothing},
        "model_executor.models.v4_modules.engram": {
            "CompressedTokenizer": SimpleNamespace(lookup_table=[])
        },
        "model_executor.parallel_utils.parallel_state": {"PG": groups},
        "model_executor.utils": {"Movable": lambda value: value},
        "timer": dict.fromkeys(("cpu_timer", "cuda_graph_timer", "cuda_timer"), Idle()),
        "utils": {"Counter": itertools.count},
        "ve.multimodal_processor": {},
        "ve.schema": {"free_deferred_pool_handles": nothing},
        "worker.base": {"WorkerBase": Idle},
    }


def _register(module: str, offers: dict[str, Any]) -> None:
    """Any other name can be imported from the module, but not called."""

    def missing(name: str) -> Callable[..., NoReturn]:
        def refuse(*arguments: object, **keywords: object) -> NoReturn:
            raise AdapterError(f"DeepInfer called {module}.{name}, which has no stand-in")

        if name.startswith("__"):
            raise AttributeError(name)
        return refuse

    sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(offers, __getattr__=missing)


def install() -> None:
    """Call this before importing DeepInfer."""
    os.environ.setdefault("DEEPINFER_CPP_LOG_LEVEL", "off")
    _register("deep_cluster.hardware", {"get_bf16_tflops_limit": int})
    for name, offers in _modules().items():
        _register(f"deepinfer.{name}", offers)
    sys.modules["deepinfer._C.engine"] = import_module("deepinfer._stepcheck")
