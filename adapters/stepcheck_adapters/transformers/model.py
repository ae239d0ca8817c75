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
    logits_for,
    row_through_blocks,
    row_through_slots,
)
from stepcheck_adapters.transformers.copies import CopyWatcher
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Batch, Row

_LAYER = "full_attention"
_HEAD_SIZE = 16
BYTES_PER_TOKEN = 2 * _HEAD_SIZE * 4
"""A key and a value. The pool is aligned to 128 bytes, so with this it has no spare block."""

_PAGES_PER_BLOCK = 2
"""A page of keys, then one of values. Rows address the keys, so only even pages appear."""


class Model:
    """One layer of flash attention, which reads the tensors that the kernel would."""

    config = LlamaConfig(num_hidden_layers=1, attn_implementation="flash_attention_2")
    device = torch.device("cpu")
    dtype = torch.float32

    def __init__(self, executor: Executor, page_size: int) -> None:
        self._executor = executor
        self._page_size = page_size
        self._processor: Any = None
        self._watcher: CopyWatcher | None = None

    def attach(self, processor: Any) -> None:
        """The tensors of a batch do not say whose rows they hold, but the batch processor does."""
        self._processor = processor
        if processor.cb_config.cpu_offload_space:
            self._watcher = CopyWatcher(
                processor.cache.cache_tensor,
                processor.offloading_manager._cpu_tensor,
                BYTES_PER_TOKEN * self._page_size // _PAGES_PER_BLOCK,
            )

    def eval(self) -> "Model":
        return self

    def _get_logits_processor(self, generation_config: object) -> Any:
        return LogitsProcessorList()

    def __call__(self, **inputs: Any) -> Any:
        length = inputs["input_ids"].size(1)
        if self._processor is None:  # The pass that shows the cache what shape to take.
            states = torch.empty(1, 1, length, _HEAD_SIZE)
            return inputs["cache"].update(states, states, 0, {})
        rows = list(self._rows(inputs))
        if inputs["block_table"] is None:
            self._check_varlen(inputs, sum(len(row.tokens) for row in rows))
        results = self._executor.run(Batch(rows, copies=self._copies_before(rows)))
        ends = inputs["cu_seq_lens_q"].tolist()[1 : len(rows) + 1]
        logits = logits_for([result.tokens[-1] for result in results], ends, length)
        return SimpleNamespace(logits=torch.from_numpy(logits[None]))

    def _check_varlen(self, inputs: dict[str, Any], num_tokens: int) -> None:
        """What the kernel relies on, and no row shows."""
        check_longest("max_length_q", inputs["max_length_q"], inputs["cu_seq_lens_q"].tolist())
        keys = inputs["cu_seq_lens_k"][_LAYER].tolist()
        check_longest("max_length_k", inputs["max_length_k"][_LAYER], keys)
        [allocator] = self._processor.cache.cache_allocators.values()
        padding = set(inputs["write_index"][0][num_tokens:].tolist())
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

    def _copies_before(self, rows: list[Row]) -> list[tuple[int, int]]:
        if self._watcher is None:
            return []
        copies = self._watcher.copies()
        pages = {slot // self._page_size for row in rows for slot in row.write_slots or ()}
        self._watcher.stamp(pages.union(*(row.blocks[-1:] for row in rows if row.blocks)))
        return copies


def _spans(cumulative_lengths: torch.Tensor) -> list[slice]:
    return [slice(*bounds) for bounds in pairwise(cumulative_lengths.tolist())]
