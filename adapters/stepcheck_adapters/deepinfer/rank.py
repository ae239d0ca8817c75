"""DeepInfer's `LLMEngine` and `Worker`, with no device under them."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from deepinfer import _stepcheck as native
from deepinfer.engine import llm_engine
from deepinfer.worker import worker

from stepcheck_adapters.deepinfer.configs import engine_configs
from stepcheck_adapters.deepinfer.runner import ModelRunner
from stepcheck_adapters.deepinfer.stand_ins import Idle, groups, nothing
from stepcheck_adapters.lockstep import Member
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config


class _Pinned(np.ndarray[Any, Any]):
    def cuda(self, non_blocking: bool) -> Any:
        return np.array(self)


def _prepare_zos_inputs(*arguments: Any) -> tuple[Any, ...]:
    *arrays, overlaps = native.prepare_zos_inputs(*arguments)
    return *(array.view(_Pinned) if overlaps else None for array in arrays), overlaps


# These names change only for the two modules: the process may have other uses for torch and GPUs.
llm_engine.torch = worker.torch = SimpleNamespace(
    **vars(torch) | {"cuda": SimpleNamespace(Event=Idle), "inference_mode": nullcontext}
)
llm_engine.os = SimpleNamespace(**vars(os) | {"environ": {"CUDA_VISIBLE_DEVICES": "0"}})
llm_engine.dist = SimpleNamespace(get_rank=nothing)
llm_engine.FlopsEstimator = nothing
worker.prepare_zos_inputs = _prepare_zos_inputs


class _Worker(worker.Worker):
    """The real order of forward pass, sampling and post-processing, around our model runner."""

    is_driver_worker = True
    gpu_cache = None
    decode_perf_curve = ()
    load_model = profile_num_available_blocks = init_cache_engine = warm_up_model = nothing
    maybe_gc_collect = stop = nothing

    def __init__(self, runner: ModelRunner, engine: Any) -> None:
        callbacks = worker.EngineCallbacks(engine.post_process, engine.pre_sampler_sync)
        super().__init__(*[None] * 8, engine_callbacks=callbacks)
        self.model_runner = runner

    def run_workers(self, method: str, driver_keywords: dict[str, Any], **keywords: Any) -> Any:
        return getattr(self, method)(**driver_keywords, **keywords)


class Rank(llm_engine.LLMEngine):
    """The engine of one data-parallel rank, which votes through `member`."""

    closed = True
    """Until start-up says otherwise. The destructor reads it even if the config was refused."""

    def __init__(self, config: Config, executor: Executor, member: Member) -> None:
        self.runner = ModelRunner(executor, member.rank)
        group = native.ProcessGroup(member.rank, config.ranks, member.all_gather)
        groups.data_parallel_group = groups.cpu_data_parallel_group = lambda: group
        super().__init__(*engine_configs(config, member.rank), log_stats=False)

    def _init_workers(self) -> None:
        self.driver_worker = _Worker(self.runner, self)
