"""SGLang's model runner, with the suite's executor where the model would be."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from attrs import evolve
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.mm_utils import pad_mm_tokens
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.model_runner import ModelRunner, ModelRunnerOutput
from sglang.srt.models.registry import ModelRegistry
from sglang.srt.runtime_context import get_parallel

from stepcheck_adapters.rows import KernelError, row_through_slots
from stepcheck_adapters.sglang.media import Encoder
from stepcheck_adapters.sglang.states import States
from stepcheck_adapters.sglang.window import Window
from stepcheck_spec.cache_records import State, Table
from stepcheck_spec.engine import Executor
from stepcheck_spec.records import Agreed, Batch, Kind, Row

_KINDS = {
    ForwardMode.EXTEND: Kind.PREFILL,
    ForwardMode.DECODE: Kind.DECODE,
    ForwardMode.MIXED: Kind.MIXED,
}


class _Model(torch.nn.Module):
    pad_input_ids = staticmethod(pad_mm_tokens)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


ModelRegistry.models.update(LlamaForCausalLM=_Model, FalconH1ForCausalLM=_Model)


class Runner(ModelRunner):
    """It loads nothing and captures nothing, but sizes and builds the pools as ever."""

    executor: Executor
    encoder: Encoder
    preloaded_weights_bytes = 0
    _second: Window | States | None = None
    """The cache beside full attention."""

    def init_torch_distributed(self) -> None:
        self.pp_group = get_parallel().pp_group
        self.pre_model_load_memory = 64.0

    def load_model(self) -> None:
        torch.set_num_threads(1)  # As SGLang does beside a GPU.
        self.model = _Model()
        self.dtype = self.model_config.dtype
        span = self.model_config.sliding_window_size
        self.sliding_window_size = span and span - 1  # As Gemma 3 and gpt-oss count it.
        self.prefill_aware_swa = False

    def init_attention_backends(self) -> None:
        """The second pool's blocks are numbered after the first's, and its page of padding."""
        super().init_attention_backends()
        first_block = self.max_total_num_tokens // self.page_size + 1
        if self.req_to_token_pool.holds_state_slots:
            self._second = States(self, first_block)
        elif self.is_hybrid_swa:
            self._second = Window(self, first_block)

    def init_cuda_graphs(self, capture_decode_cuda_graph: bool = True) -> None:
        self.prefill_cuda_graph_runner = self.decode_cuda_graph_runner = None

    def forward(self, batch: ForwardBatch, pp_proxy_tensors: None = None) -> ModelRunnerOutput:
        drops, encodes = self.encoder.run(batch)
        rows, copies = list(self._rows(batch)), []
        if self._second and rows:
            entries: Iterator[Table | State] = self._second.entries(batch, rows)
            rows = [_with_caches(row, entry) for row, entry in zip(rows, entries, strict=True)]
            copies = self._second.copies()
        rank = get_parallel().attn_dp_rank
        launched = Batch(rows, rank, copies=copies, drops=drops, encodes=encodes)
        if get_parallel().num_dp_ranks > 1:  # One rank may then prefill while another decodes.
            self._results = self.executor.run(evolve(launched, agreed=_agreed(batch)))
        else:
            self._results = self.executor.run(evolve(launched, kind=_KINDS.get(batch.forward_mode)))
        return ModelRunnerOutput(LogitsProcessorOutput(next_token_logits=None), can_run_graph=False)

    def sample(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return torch.tensor([result.tokens[-1] for result in self._results], dtype=torch.int64)

    def _rows(self, batch: ForwardBatch) -> Iterator[Row]:
        """Read what attention would: where to write from the batch, where to read from the pool."""
        if batch.forward_mode.is_idle():
            return
        tokens, positions = batch.input_ids.tolist(), batch.positions.tolist()
        writes = batch.out_cache_loc.tolist()
        tables = self.req_to_token_pool.req_to_token.numpy()
        counts = batch.extend_seq_lens_cpu or [1] * batch.batch_size
        if not sum(counts) == len(tokens) == len(positions) == len(writes):
            raise KernelError(
                f"the rows have {sum(counts)} tokens, and the batch has {len(tokens)} ids, "
                f"{len(positions)} positions and {len(writes)} slots to write"
            )
        for id, table, length, (first, end) in zip(
            batch.rids,
            batch.req_pool_indices.tolist(),
            batch.seq_lens.tolist(),
            itertools.pairwise([0, *itertools.accumulate(counts)]),
            strict=True,
        ):
            query, keys = slice(first, end), tables[table, :length].tolist()
            yield row_through_slots(id, tokens[query], positions[query], keys, writes[query])


def _with_caches(row: Row, second: Table | State) -> Row:
    full = Table(slots=row.slots, write_slots=row.write_slots)
    return Row(row.request_id, row.start, row.tokens, caches=(full, second))


def _agreed(batch: ForwardBatch) -> dict[str, Agreed]:
    """What the schedulers have gathered from each other, as the collectives will read it."""
    return {
        "tokens": batch.original_global_num_tokens_cpu,
        "any_prefill": batch.is_extend_in_batch,
        "decode_graph": batch.can_run_decode_cuda_graph,
        "prefill_graph": batch.can_run_dp_prefill_cuda_graph,
    }
