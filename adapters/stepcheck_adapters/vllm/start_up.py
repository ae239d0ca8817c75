"""Which configs vLLM accepts. Its own start-up checks decide, since they have had bugs too.

A check that lets through a pool which is a block too small must lead to a hang in the suite, as it
would in production. So `fit` changes a config only after vLLM has refused it, and then as the
refusal advises. What start-up accepts, it promises to serve up to `max_model_len`.
"""

import copy
from collections.abc import Callable
from functools import cache, lru_cache

from attrs import evolve
from vllm.config import SchedulerConfig, VllmConfig

from stepcheck_adapters.vllm import configs
from stepcheck_adapters.vllm.fit_caches import fit_caches, planned, without_idle_options
from stepcheck_adapters.vllm.media import fit_encoder
from stepcheck_adapters.vllm.releases import keywords
from stepcheck_spec.records import Config

_MAX_OVERLAP = 3 if "async_scheduling_depth" in keywords(SchedulerConfig) else 1
_PLAIN = Config(8, 2, 4, 2, 8)
_REMEMBERED = 4096
_THRESHOLD = "long_prefill_token_threshold"


def fit(config: Config) -> Config:
    config = evolve(config, overlap=min(config.overlap, _MAX_OVERLAP))
    if config.caches:
        return fit_encoder(fit_caches(_fit_scheduler(config)))
    return fit_encoder(without_idle_options(_fit_scheduler(_fit_pool(config))))


def _fit_pool(config: Config) -> Config:
    if _pool_suffices(config):
        return config
    length = min(config.max_model_len, config.num_blocks * config.block_size)
    while length > 1 and not _pool_suffices(evolve(config, max_model_len=length)):
        length = max(1, length - config.block_size)
    config = evolve(config, max_model_len=length)
    while not _pool_suffices(config):
        config = evolve(config, num_blocks=config.num_blocks + 1)
    return config


def _fit_scheduler(config: Config) -> Config:
    while refusal := _scheduler_refusal(config):
        remedy = next((each for name, each in _REMEDIES.items() if name in refusal), None)
        if remedy is None or remedy(config) == config:
            break  # The engine will not start, and that says why.
        config = remedy(config)
    return config


_REMEDIES: dict[str, Callable[[Config], Config]] = {
    f"{_THRESHOLD} (": lambda config: evolve(
        config, options={**config.options, _THRESHOLD: config.max_model_len}
    ),
    "max_num_seqs (": lambda config: evolve(config, max_batch_requests=config.max_batch_tokens),
    "max_model_len (": lambda config: evolve(config, max_model_len=config.max_batch_tokens),
}
"""By the setting that a refusal quotes."""


@lru_cache(_REMEMBERED)
def _scheduler_refusal(config: Config) -> str | None:
    try:
        configs.scheduler_config(config, None)
    except ValueError as refusal:
        return str(refusal)
    return None


def _pool_suffices(config: Config) -> bool:
    return _plans_a_cache(config.block_size, config.num_blocks, config.max_model_len)


@lru_cache(_REMEMBERED)
def _plans_a_cache(block_size: int, num_blocks: int, max_model_len: int) -> bool:
    """A copy of a config that is already valid is far cheaper than a new one."""
    made = copy.copy(_template())
    made.model_config = copy.copy(made.model_config)
    made.model_config.max_model_len = max_model_len
    made.cache_config = copy.copy(made.cache_config)
    return bool(planned(evolve(_PLAIN, block_size=block_size, num_blocks=num_blocks), made))


@cache
def _template() -> VllmConfig:
    return configs.vllm_config(_PLAIN, rank=0, scheduler_cls=None)


def warm_up() -> None:
    """vLLM imports a second's worth of modules for its first config. Do that before any fork."""
    _template()
