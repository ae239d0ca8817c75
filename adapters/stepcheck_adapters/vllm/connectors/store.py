"""A small KV connector for a store that is shared by key, such as a vendor would write.

The scheduler's half looks a prompt's blocks up, and says what to load and save. The worker's half
copies. Only `_copy` and `_poll` know of the suite: point them at your own transport to deploy it.
"""

from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.v1.request import RequestStatus

from stepcheck_adapters.vllm.connectors.site import site
from stepcheck_spec.records import Transfer

Pairs = list[tuple[int, int]]

_SERVED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)


@dataclass
class Orders(KVConnectorMetadata):
    """From the scheduler's half to the worker's, by request."""

    loads: dict[str, Pairs] = field(default_factory=dict)
    saves: dict[str, dict[bytes, int]] = field(default_factory=dict)


class StoreConnector(KVConnectorBase_V1):
    requires_kv_delivery = False

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._suite, self._rank, shared = site()
        self._index: dict[bytes, int] = shared.setdefault("index", {})
        """Where the store has each block. It never evicts, so a place is never used again."""
        self._places = shared.setdefault("places", count())
        self._size = vllm_config.cache_config.block_size
        self._sync = vllm_config.kv_transfer_config.get_from_extra_config("sync_loads", False)
        self._orders = Orders()
        self._found: dict[str, tuple[int, list[int]]] = {}
        self._loading: dict[str, dict[int, Pairs]] = {}
        self._saving: dict[str, tuple[int, dict[bytes, int]]] = {}
        self._bad_blocks: set[int] = set()

    # The scheduler's half.

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        """The last token is always computed, for its logits."""
        first, last = num_computed_tokens // self._size, (request.num_tokens - 1) // self._size
        keys = takewhile(self._index.__contains__, request.block_hashes[first:last])
        places = [self._index[key] for key in keys]
        self._found[request.request_id] = first, places
        return len(places) * self._size, bool(places) and not self._sync

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        first, places = self._found.pop(request.request_id, (0, []))
        if num_external_tokens:
            [table] = blocks.get_block_ids()
            self._orders.loads[request.request_id] = list(zip(places, table[first:], strict=False))

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        """True keeps its blocks until the worker's half reports that they are saved."""
        self._found.pop(request.request_id, None)
        whole = min(request.num_computed_tokens, request.num_tokens - 1) // self._size
        blocks = zip(request.block_hashes[:whole], block_ids, strict=False)
        new = {key: block for key, block in blocks if key not in self._index}
        if new and request.status in _SERVED:
            self._orders.saves[request.request_id] = new
        return request.request_id in self._orders.saves, None

    def build_connector_meta(self, scheduler_output: Any) -> Orders:
        orders, self._orders = self._orders, Orders()
        return orders

    def reset_cache(self) -> bool:
        """A reset succeeds only while no block is held, so no save can be under way."""
        self._index.clear()
        return True

    # The worker's half.

    def start_load_kv(self, forward_context: Any, **keywords: Any) -> None:
        """In two parts, so that one may fail and the other not."""
        for id, pairs in self._get_connector_metadata().loads.items():
            parts = filter(None, (pairs[: len(pairs) // 2], pairs[len(pairs) // 2 :]))
            loads = {self._copy("store", self._rank, part, self._sync): part for part in parts}
            if self._sync:
                self._note_failures(loads)
            else:
                self._loading[id] = loads

    def wait_for_save(self) -> None:
        for id, blocks in self._get_connector_metadata().saves.items():
            places = dict(zip(blocks, self._places, strict=False))
            pairs = [(blocks[key], place) for key, place in places.items()]
            self._saving[id] = self._copy(self._rank, "store", pairs, after_batches=True), places

    def get_transfer_results(self, finished_req_ids: set[str]) -> KVConnectorTransferResults:
        results = KVConnectorTransferResults(finished_sending=set(), finished_recving=set())
        for id, loads in list(self._loading.items()):
            if None not in [self._poll(number) for number in loads]:
                self._note_failures(self._loading.pop(id))
                results.finished_recving.add(id)
        for id, (number, places) in list(self._saving.items()):
            if (ok := self._poll(number)) is not None:
                self._index |= places if ok else {}  # Only now may others find them.
                results.finished_sending.add(id)
                del self._saving[id]
        return results

    def get_block_ids_with_load_errors(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def wait_for_layer_load(self, layer_name: str) -> None:
        """It loads whole blocks, not layer by layer."""

    def save_kv_layer(self, *arguments: Any, **keywords: Any) -> None:
        """It saves when a request has finished."""

    def _note_failures(self, loads: dict[int, Pairs]) -> None:
        for number, pairs in loads.items():
            if not self._poll(number, wait=True):
                self._bad_blocks |= {block for _, block in pairs}

    # The transport.

    def _copy(self, source: int | str, target: int | str, pairs: Pairs, after_batches: bool) -> int:
        transfer = Transfer(source, target, pairs, after_batches=after_batches, may_fail=True)
        return self._suite.transfer(transfer)

    def _poll(self, number: int, wait: bool = False) -> bool | None:
        return self._suite.poll(number, wait=wait)
