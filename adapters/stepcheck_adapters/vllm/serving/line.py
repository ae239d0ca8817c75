"""Reads a `vllm serve` line with vLLM's own parser, and says it as a config.

Where vLLM would ask the GPU for a default, this takes an H100's, and says so.
"""

import io
from argparse import Namespace
from collections.abc import Sequence
from contextlib import redirect_stderr, redirect_stdout
from functools import cache
from typing import Any

from attrs import evolve, frozen
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.platforms import current_platform
from vllm.utils.argparse_utils import FlexibleArgumentParser

from stepcheck_adapters.vllm.serving.model import Model, read_model
from stepcheck_spec.cache_records import Cache, CacheKind
from stepcheck_spec.pools import Pools
from stepcheck_spec.records import TOKEN_IDS, Config, Feature

_BUDGET, _SEATS, _BLOCK, _STATE_BLOCK = 8192, 1024, 16, 512
_LENGTH_IF_UNSAID = 8192
_MOST_RANKS = 2

_OPTIONS = (
    *("long_prefill_token_threshold", "long_prefill_token_threshold_adaptive", "watermark"),
    *("scheduler_reserve_full_isl", "prefill_schedule_interval", "cache_aware_admission_window"),
    *("max_num_inflight_kv_loads", "max_async_kv_loads_per_step"),
)
"""These flags are options of the same name."""
_NOT_MODELLED = (
    *("max_num_scheduled_tokens", "max_num_active_seqs", "max_num_queued_reqs"),
    *("max_num_queued_tokens", "cache_aware_admission_threshold", "mamba_block_size"),
    *("pipeline_parallel_size", "pp_microbatch_min_tokens", "decode_context_parallel_size"),
    *("prefill_context_parallel_size", "enable_elastic_ep", "dp_sync_interval", "enable_dbo"),
    *("enable_lora", "enable_prompt_embeds", "enable_sleep_mode", "enable_extensible_kv_cache"),
    *("kv_sharing_fast_prefill", "swa_bounded_replay", "use_replayssm", "mm_encoder_only"),
    *("disable_hybrid_kv_cache_manager", "ec_transfer_config", "ec_manager_config"),
    *("aux_output_config", "diffusion_config", "worker_cls"),
)
"""These bear on scheduling too. Any flag in neither list, and not read below, does not."""
_WITHOUT_A_DRAFT_CACHE = ("ngram", "ngram_gpu", "suffix", "medusa")
_CONNECTORS: dict[str, tuple[str, dict[str, Any]]] = {
    "OffloadingConnector": ("vllm-offload", {"connector": "offloading"}),
    "SimpleCPUOffloadConnector": ("vllm-offload", {"connector": "simple"}),
    "NixlConnector": ("vllm-nixl", {"slow_prefills": True}),
    "NixlPushConnector": ("vllm-nixl", {"both_at_once": True}),
}

OFF_BY_FLAG = {
    "long_prefill_token_threshold": "--long-prefill-token-threshold 0",
    "cache_aware_admission_window": "--cache-aware-admission-window 0",
    "match_unit": "no --prefix-match-unit",
    "kv_load_failure_policy": 'kv_load_failure_policy "fail" in --kv-transfer-config',
    Feature.PRIORITY: "--scheduling-policy fcfs",
    Feature.OVERLAP: "--no-async-scheduling",
    Feature.DRAFTS: "no --speculative-config",
    Feature.PREFIX_CACHE: "--no-enable-prefix-caching",
    Feature.OFFLOAD: "no --kv-transfer-config",
    Feature.CHUNKED_PREFILL: "--no-enable-chunked-prefill",
    Feature.MEDIA: "--language-model-only",
}
"""What an operator can switch off, the cheapest first."""


@frozen
class Deployment:
    engine: str
    config: Config
    """Its pool is a guess, unless `has_a_known_pool`."""
    features: frozenset[str]
    """Those that its requests may use."""
    flags: dict[str, str]
    """What switches each feature and option on."""
    has_a_known_pool: bool
    fills_its_pool: bool
    """`max_model_len` is made as large as the pool allows."""
    unchecked: tuple[str, ...]
    assumed: tuple[str, ...]


def read_line(words: Sequence[str]) -> Deployment:
    """Raises ValueError with the cause."""
    if "serve" not in words[:2]:
        raise ValueError("give the whole line after `--`, as in `-- vllm serve MODEL FLAGS...`")
    arguments = _parsed(words[list(words).index("serve") :])
    if arguments.scheduler_cls:
        raise ValueError("--scheduler-cls replaces the scheduler: check it as a plug-in instead")
    if arguments.runner == "pooling" or arguments.convert not in ("auto", "none"):
        raise ValueError("pooling models are not covered")
    return _Reader(arguments, read_model(arguments)).deployment()


@cache
def _parser() -> tuple[Any, Any]:
    current_platform.device_type = current_platform.device_type or "cpu"  # Its defaults need one.
    parser = FlexibleArgumentParser(prog="vllm")
    return parser, make_arg_parser(parser.add_subparsers().add_parser("serve"))


def _parsed(words: Sequence[str]) -> Namespace:
    said = io.StringIO()
    try:
        with redirect_stderr(said), redirect_stdout(said):
            arguments: Namespace = _parser()[0].parse_args(list(words))
    except SystemExit:
        raise ValueError(f"vLLM's parser says: {said.getvalue().splitlines()[-1]}") from None
    except Exception as error:
        raise ValueError(f"vLLM's parser says: {error}") from error
    return arguments


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


class _Reader:
    def __init__(self, arguments: Namespace, model: Model) -> None:
        self._line, self._model = arguments, model
        self._flags: dict[str, str] = {}
        self._assumed: list[str] = []
        self._unchecked = [_flag(name) for name in _NOT_MODELLED if self._is_set(name)]

    def deployment(self) -> Deployment:
        line = self._line
        config = self._with_media(self._with_caches(self._with_drafts(self._limits())))
        engine, config = self._with_connectors(config)
        features = {Feature.ABORT, Feature.STOP_TOKEN, Feature.NAMESPACE}
        features |= {Feature.MEDIA} if config.encoder_budget else set()
        if not line.num_gpu_blocks_override:
            self._assumed.append(
                "the pool's size depends on the GPU, so traffic is taken to fill it"
            )
        return Deployment(
            engine,
            config,
            frozenset(features),
            self._flags,
            has_a_known_pool=bool(line.num_gpu_blocks_override),
            fills_its_pool=line.max_model_len == -1,
            unchecked=tuple(self._unchecked),
            assumed=tuple(self._assumed),
        )

    def _is_set(self, name: str) -> bool:
        return bool(getattr(self._line, name, None) != _parser()[1].get_default(name))

    def _number(self, name: str, default: int, why: str) -> int:
        if (value := getattr(self._line, name)) is None:
            self._assumed.append(f"{_flag(name)} {default}, {why}")
        return default if value is None else int(value)

    def _switch(self, feature: Feature, name: str) -> bool:
        """Each of these is on by default."""
        value = getattr(self._line, name)
        self._flags[feature] = _flag(name) + " (the default)" * (value is None)
        return value is not False

    def _limits(self) -> Config:
        line, model = self._line, self._model
        length = line.max_model_len if (line.max_model_len or 0) > 0 else model.length
        length = length or _LENGTH_IF_UNSAID
        chunked = self._switch(Feature.CHUNKED_PREFILL, "enable_chunked_prefill")
        budget = self._number(
            "max_num_batched_tokens", _BUDGET if chunked else max(_BUDGET, length), "as on an H100"
        )
        options = {name: getattr(line, name) for name in _OPTIONS if self._is_set(name)}
        self._flags |= {name: f"{_flag(name)} {value}" for name, value in options.items()}
        self._flags[Feature.PRIORITY] = "--scheduling-policy priority"
        self._flags[Feature.DATA_PARALLEL] = f"--data-parallel-size {line.data_parallel_size}"
        size = line.block_size or _BLOCK
        overlaps = self._switch(Feature.OVERLAP, "async_scheduling")
        return Config(
            max_batch_tokens=budget,
            max_batch_requests=self._number("max_num_seqs", min(_SEATS, budget), "as on an H100"),
            block_size=size,
            num_blocks=(line.num_gpu_blocks_override or 0) - 1
            if line.num_gpu_blocks_override
            else -(-length // size),
            max_model_len=length,
            chunked_prefill=chunked,
            prefix_cache=self._switch(Feature.PREFIX_CACHE, "enable_prefix_caching"),
            priority=line.scheduling_policy == "priority",
            overlap=overlaps * max(1, (line.async_scheduling_depth or 0) - 1),
            ranks=min(line.data_parallel_size, _MOST_RANKS) if model.has_experts else 1,
            options=options,
            stop_tokens=TOKEN_IDS[-model.stop_tokens :] if model.stop_tokens > 1 else (),
        )

    def _with_drafts(self, config: Config) -> Config:
        line, caches = self._line, list(self._model.caches)
        given = {
            key.replace("-", "_"): each for key, each in (line.speculative_config or {}).items()
        }
        method = line.spec_method or given.get("method") or given.get("model")
        if not (given or method or line.spec_model):
            return evolve(config, caches=caches if any(each.features for each in caches) else ())
        if not (drafts := line.spec_tokens or given.get("num_speculative_tokens")):
            self._assumed.append("one draft token, since the line does not say how many")
        self._flags[Feature.DRAFTS] = self._flags[Feature.DRAFTER_CACHE] = "--speculative-config"
        if method not in _WITHOUT_A_DRAFT_CACHE:
            caches = [Cache(lookahead=1), *(each for each in caches if each.features)]
            if not any(name in str(method) for name in ("eagle", "mtp")):
                self._unchecked.append(f"--speculative-config: {method} is checked as EAGLE")
        elif method != "ngram_gpu" and line.async_scheduling is None:
            config = evolve(config, overlap=0)  # vLLM turns it off for a drafter on the host.
        caches = caches if any(each.features for each in caches) else []
        return evolve(config, draft_tokens=int(drafts or 1), caches=caches)

    def _with_caches(self, config: Config) -> Config:
        line, kinds = self._line, {cache.kind for cache in config.caches}
        self._flags[Feature.SLIDING_WINDOW] = "the model's sliding window"
        self._flags[Feature.RECURRENT_STATE] = "the model's recurrent layers"
        if not config.caches:
            return config
        options: dict[str, Any] = {}
        if CacheKind.STATE in kinds and config.prefix_cache:
            config = evolve(config, block_size=max(config.block_size, _STATE_BLOCK))
            self._assumed.append(
                f"blocks of {config.block_size}, since vLLM makes them as large as a state, and "
                "kernels that save a state from the middle of a row, as Mamba2's do"
            )
            options = {"checkpoint": 1, "match_unit": line.prefix_match_unit}
            options["shared_checkpoint"] = line.enable_mamba_shared_prefix_checkpoint
            self._flags["checkpoint"] = "the model's kernels"
            self._flags["match_unit"] = f"--prefix-match-unit {line.prefix_match_unit}"
        options = {name: value for name, value in options.items() if value}
        if self._is_set("prefix_cache_retention_interval"):
            interval = line.prefix_cache_retention_interval
            options["retention"] = interval and max(1, interval // Pools(config).unit)
        return evolve(config, options={**config.options, **options})

    def _with_media(self, config: Config) -> Config:
        line, budget = self._line, config.max_batch_tokens
        limits = line.limit_mm_per_prompt or {}
        banned = {name for name, limit in limits.items() if limit in (0, {"count": 0})}
        if not self._model.modalities - banned or line.language_model_only:
            return config
        self._flags[Feature.MEDIA] = "images or sound" + ", with --disable-chunked-mm-input" * bool(
            line.disable_chunked_mm_input
        )
        self._assumed.append("the encoder's budget is the token budget, as for moderate items")
        room, whole = line.encoder_cache_size or budget, bool(line.disable_chunked_mm_input)
        if room > budget:
            self._flags[Feature.MEDIA] += f", with --encoder-cache-size {room}"
        return evolve(config, encoder_budget=budget, encoder_cache=room, whole_items=whole)

    def _with_connectors(self, config: Config) -> tuple[str, Config]:
        engine, given = "vllm", self._line.kv_transfer_config
        for name, extra in self._connectors():
            if name not in _CONNECTORS or config.caches or (config.ranks > 1 and engine == "vllm"):
                beside = " beside this model's caches or ranks" * (name in _CONNECTORS)
                self._unchecked.append(f"--kv-transfer-config: {name}{beside}")
                continue
            own, options = _CONNECTORS[name]
            if given and given.kv_load_failure_policy != "fail":
                extra["kv_load_failure_policy"] = given.kv_load_failure_policy
            feature = Feature.DISAGGREGATION if own == "vllm-nixl" else Feature.OFFLOAD
            self._flags |= dict.fromkeys((feature, *options), f"--kv-transfer-config ({name})")
            self._flags |= {each: f"--kv-transfer-config ({each})" for each in extra}
            scalars = {key: it for key, it in extra.items() if not isinstance(it, dict | list)}
            config = evolve(config, options={**config.options, **options, **scalars})
            if own == "vllm-nixl":
                config = evolve(config, ranks=2, prefill_ranks=1)
            else:
                config = evolve(config, host_blocks=config.num_blocks)
            engine = "vllm-nixl" if config.prefill_ranks else own
        return engine, config

    def _connectors(self) -> list[tuple[str, dict[str, Any]]]:
        """Each one's name and settings. MultiConnector stands for its parts."""
        line, given = self._line, self._line.kv_transfer_config
        name = given.kv_connector if given else None
        extra = dict(given.kv_connector_extra_config) if given else {}
        if line.kv_offloading_size:
            is_native = line.kv_offloading_backend == "native"
            name = "OffloadingConnector" if is_native else line.kv_offloading_backend
        if name == "MultiConnector":
            return [
                (str(part.get("kv_connector")), dict(part.get("kv_connector_extra_config", {})))
                for part in extra.get("connectors", ())
            ]
        return [(name, extra)] if name else []
