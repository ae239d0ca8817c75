"""The adapter for vLLM with a connector that offloads, its own or a vendor's."""

from typing import Any

from attrs import evolve
from vllm.config import KVTransferConfig

from stepcheck_adapters.vllm.connectors import copiers, store
from stepcheck_adapters.vllm.connectors.executor import ConnectedExecutor
from stepcheck_adapters.vllm.connectors.site import Site, building
from stepcheck_adapters.vllm.core import Core
from stepcheck_adapters.vllm.engine import VLLM
from stepcheck_adapters.vllm.known import transfers
from stepcheck_adapters.vllm.layers import BYTES_PER_TOKEN
from stepcheck_adapters.vllm.options import OF_THE_CACHES, OF_THE_RANKS, Options
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Config, Feature

_FOR_ANY_CONNECTOR: Options = {
    **{k: v for k, v in VLLM.profile.options.items() if k not in OF_THE_CACHES | OF_THE_RANKS},
    "kv_load_failure_policy": ("fail", "recompute", "recompute"),
    "max_num_inflight_kv_loads": (None, 1, 2),
    "max_async_kv_loads_per_step": (None, 1),
}
OF_OFFLOADING: Options = {
    "blocks_per_chunk": (1, 2, 3),
    "eviction_policy": ("lru", "arc"),
    "offload_prompt_only": (True, False),
    "store_threshold": (0, 2),
    "sync_load_budget_bytes": (0, 4 * BYTES_PER_TOKEN, 1 << 20),
}
_OF_EACH: dict[str, Options] = {
    "offloading": OF_OFFLOADING,
    "simple": {"lazy_offload": (False, True)},
    "store": {"sync_loads": (False, True)},
}
_NOT_WITH_A_CONNECTOR = {*CACHE_FEATURES, Feature.DATA_PARALLEL, Feature.PAUSE, Feature.SOAK}


class VLLMOffload(VLLM):
    """To check a connector of your own, subclass it and replace `kv_transfer_config`."""

    common_options = _FOR_ANY_CONNECTOR
    """Those that are not of one of the built-in connectors."""

    profile = evolve(
        VLLM.profile,
        features=VLLM.profile.features - _NOT_WITH_A_CONNECTOR | {Feature.OFFLOAD},
        promises=(),
        options={
            **_FOR_ANY_CONNECTOR,
            "connector": ("offloading", "simple", "store", "offloading"),
            **{name: values for each in _OF_EACH.values() for name, values in each.items()},
        },
        known=(*VLLM.profile.known, *transfers.OF_OFFLOADING),
        tried_on={"vllm": ("0.35.0",)},
    )

    @classmethod
    def fit(cls, config: Config) -> Config:
        if config.host_blocks and _connector(config) == "simple":  # It turns itself off without.
            config = evolve(config, prefix_cache=True)
        return super().fit(config)

    def __init__(self, config: Config, executor: Executor) -> None:
        self._shared: dict[str, Any] = {}
        super().__init__(config, executor)

    def kv_transfer_config(self, rank: int) -> KVTransferConfig:
        """What you would pass as `--kv-transfer-config`."""
        config, kind = self.config, _connector(self.config)
        extra = {name: config.options[name] for name in _OF_EACH[kind] if name in config.options}
        if kind == "store":
            return self.connector("StoreConnector", extra, kv_connector_module_path=store.__name__)
        if kind == "simple":  # Its pool has a null block too.
            extra["num_cpu_blocks"] = config.host_blocks + 1
            return self.connector("SimpleCPUOffloadConnector", extra)
        blocks = max(config.host_blocks, extra.get("blocks_per_chunk", 1))
        extra["cpu_bytes_to_use"] = blocks * config.block_size * BYTES_PER_TOKEN
        extra |= {"spec_name": "PlayedSpec", "spec_module_path": copiers.__name__}
        return self.connector("OffloadingConnector", extra)

    def connector(self, name: str, extra: dict[str, Any], **settings: Any) -> KVTransferConfig:
        """A config for that connector, with the failure policy that the search has chosen."""
        policy = self.config.options.get("kv_load_failure_policy", "fail")
        settings = {"kv_role": "kv_both", "kv_load_failure_policy": policy} | settings
        return KVTransferConfig(kv_connector=name, kv_connector_extra_config=extra, **settings)

    def _start(self, rank: int) -> Core:
        config = self.config
        if not config.moves_kv:
            return super()._start(rank)
        with building(Site(self.executor, rank, self._shared)):
            transfers = self.kv_transfer_config(rank)
            made = self._vllm_config(rank, kv_transfer_config=transfers)
            worker = self.worker_cls(config, self._ids, rank, None)
            return Core(made, ConnectedExecutor(worker, made))


def _connector(config: Config) -> str:
    return str(
        config.options.get(
            "connector", "store" if config.options.get("sync_loads") else "offloading"
        )
    )
