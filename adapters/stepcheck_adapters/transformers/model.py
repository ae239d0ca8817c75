"""A model that has the suite's executor where its layers would be."""

from collections.abc import Iterator
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from transformers import LlamaConfig, LogitsProcessorList

from stepcheck_adapters.rows import (
    KernelError,
    check_longest,
    first_of,
    logits_for,
    row_through_blocks,
    row_through_slots,
)
from stepcheck_adapters.transformers import layers
from stepcheck_adapters.transformers.copies import CopyWatcher
from stepcheck_spec.cache_records import CacheKind, Table
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Config, Row

_LAYER = layers.LAYER_TYPES[CacheKind.FULL]
_ATTENTION = "flash_attention_2"
_HEAD_SIZE = 16
BYTES_PER_TOKEN = 2 * _HEAD_SIZE * 4
"""A key and a value. The pool is aligned to 128 bytes, so with this it has no spare block."""

_PAGES_PER_BLOCK = 2
"""A page of keys, then one of values. Without `caches`, rows address the keys: the even pages."""


class Model:
    """Layers of flash attention, which read the tensors that the kernel would."""

    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, executor: Executor, config: Config) -> None:
        kinds = layers.layer_types(config)
        self.config = LlamaConfig(num_hidden_layers=len(kinds), attn_implementation=_ATTENTION)
        self.config.layer_types = kinds
        self.config.sliding_window = next((each.span for each in config.caches if each.span), None)
        self._has_a_window = bool(config.caches)
        self._executor = executor
        self._page_size = config.block_size
        self._processor: Any = None
        self._watcher: CopyWatcher | None = None

    def attach(self, processor: Any) -> None:
        """The tensors of a batch do not say whose rows they hold, but the batch processor does."""
        self._processor = processor
        if processor.cb_config.cpu_offload_space:
            parts = 1 if self._has_a_window else _PAGES_PER_BLOCK
            self._watcher = CopyWatcher(
                processor.cache.cache_tensor,
                processor.offloading_manager._cpu_tensor,
                BYTES_PER_TOKEN * self._page_size // parts,
            )

    def eval(self) -> "Model":
        return self

    def _get_logits_processor(self, generation_config: object) -> Any:
        return LogitsProcessorList()

    def __call__(self, **inputs: Any) -> Any:
        length = inputs["input_ids"].size(1)
        if self._processor is None:  # The pass that shows the cache what shape to take.
            states = torch.empty(1, 1, length, _HEAD_SIZE)
            every_layer = range(self.config.num_hidden_layers)
            return [inputs["cache"].update(states, states, layer, {}) for layer in every_layer]
        rows = list(self._rows_with_a_window(inputs) if self._has_a_window else self._rows(inputs))
        if inputs["block_table"] is None:
            self._check_varlen(inputs, sum(len(row.tokens) for row in rows))
        results = self._executor.run(Batch(rows, copies=self._copies_before(rows)))
        ends = inputs["cu_seq_lens_q"].tolist()[1 : len(rows) + 1]
        logits = logits_for([result.tokens[-1] for result in results], ends, length)
        return SimpleNamespace(logits=torch.from_numpy(logits[None]))

    def _check_varlen(self, inputs: dict[str, Any], num_tokens: int) -> None:
        """What the kernel relies on, and no row shows."""
        check_longest("max_length_q", inputs["max_length_q"], inputs["cu_seq_lens_q"].tolist())
        for kind, allocator in self._processor.cache.cache_allocators.items():
            keys = inputs["cu_seq_lens_k"][kind].tolist()
            check_longest("max_length_k", inputs["max_length_k"][kind], keys)
            padding = set(inputs["write_index"][allocator.index][num_tokens:].tolist())
            if astray := padding - {allocator.write_trash_index}:
                raise KernelError(f"padding writes its KV to the slots {sorted(astray)}")

    def _request_ids(self) -> list[str]:
        buffers = self._processor.inputs_and_outputs
        if self._processor.use_async_batching:
            buffers = buffers.io_pairs[buffers.current_pair].host_io
        return [str(scheduled.state.request_id) for scheduled in buffers.requests_in_batch]

    def _rows(self, inputs: dict[str, Any]) -> Iterator[Row]:
        [tokens], [positions] = inputs["input_ids"].tolist(), inputs["position_ids"].tolist()
        reads, writes = inputs["read_index"][0].tolist(), inputs["write_index"][0].tolist()
        tables = None if inputs["block_table"] is None else inputs["block_table"][0].tolist()
        queries = _spans(inputs["cu_seq_lens_q"])
        keys = _spans(inputs["cu_seq_lens_k"][_LAYER])
        for index, request_id in enumerate(self._request_ids()):  # Any further rows are padding.
            query, key = queries[index], keys[index]
            own = request_id, tokens[query], positions[query]
            if tables is None:
                # With nothing to read, the kernel attends to the batch's own keys.
                yield row_through_slots(*own, (reads or writes)[key], writes[query])
            else:
                yield row_through_blocks(*own, tables[index], self._page_size, key.stop - key.start)

    def _rows_with_a_window(self, inputs: dict[str, Any]) -> Iterator[Row]:
        if inputs["block_table"] is not None:
            raise KernelError("a sliding layer cannot use a block table")
        [tokens], [positions] = inputs["input_ids"].tolist(), inputs["position_ids"].tolist()
        ids = self._request_ids()
        queries = _spans(inputs["cu_seq_lens_q"])[: len(ids)]
        starts = [first_of(positions[query]) for query in queries]
        allocators = self._processor.cache.cache_allocators.values()
        tables = [list(_tables(inputs, allocator, queries, starts)) for allocator in allocators]
        for request_id, query, start, *caches in zip(ids, queries, starts, *tables, strict=True):
            yield Row(request_id, start, tokens[query], caches=caches)

    def _copies_before(self, rows: list[Row]) -> list[tuple[int, int]]:
        if self._watcher is None:
            return []
        copies = self._watcher.copies()
        tables = [table for row in rows for table in row.caches if isinstance(table, Table)]
        writers: list[Row | Table] = [*rows, *tables]
        written = [slot for each in writers for slot in each.write_slots or ()]
        pages = {slot // self._page_size for slot in written if slot is not None}
        self._watcher.stamp(pages.union(*(row.blocks[-1:] for row in rows if row.blocks)))
        return copies


def _tables(
    inputs: dict[str, Any], allocator: Any, queries: list[slice], starts: list[int]
) -> Iterator[Table]:
    reads = inputs["read_index"][allocator.index].tolist()
    writes = inputs["write_index"][allocator.index].tolist()
    keys = _spans(inputs["cu_seq_lens_k"][allocator.layer_type])
    for query, key, start in zip(queries, keys, starts, strict=False):
        if not reads and key != query:
            raise KernelError("a batch that reads no cache has other keys than its queries")
        yield layers.table(allocator, start, reads[key], writes[query])


def _spans(cumulative_lengths: torch.Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(cumulative_lengths.tolist())]
