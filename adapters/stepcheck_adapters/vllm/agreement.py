"""What vLLM's ranks agree on before each forward pass, by the model runner's own code.

They exchange their token counts, and settle on one graph mode, one padded size, whether to split
into microbatches, and whether to skip the drafter. Only the captured graphs are stood in for.
"""

import copy
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

from attrs import frozen
from vllm.config import CUDAGraphMode, ParallelConfig
from vllm.v1.worker.gpu import dp_utils

from stepcheck_adapters.vllm.group import ProcessGroup
from stepcheck_adapters.vllm.releases import construct
from stepcheck_spec.records import Agreed, Config, Row

_GROUP: ContextVar[ProcessGroup] = ContextVar("group")
"""Each rank runs in a greenlet, which has its own context."""
dp_utils.get_dp_group = _GROUP.get


@frozen
class _Graphs:
    """Stands in for a `CudaGraphManager` that has captured each power of two up to `largest`."""

    largest: int
    decode_tokens: int

    def dispatch(self, num_reqs: int, num_tokens: int, uniform: int | None, **keys: Any) -> Any:
        padded, mode = 1 << (num_tokens - 1).bit_length(), CUDAGraphMode.PIECEWISE
        if padded > self.largest:
            padded, mode = num_tokens, CUDAGraphMode.NONE
        elif uniform == self.decode_tokens:
            mode = CUDAGraphMode.FULL
        return construct(
            dp_utils.BatchExecutionDescriptor,
            cg_mode=mode,
            num_tokens=padded,
            num_reqs=num_reqs,
            num_ubatches=keys.get("num_ubatches", 1),
        )


class Agreement:
    def __init__(self, config: Config, parallel: ParallelConfig, group: ProcessGroup) -> None:
        self._group = group
        self._graphs = _Graphs(
            config.options.get("max_cudagraph_capture_size", 0), 1 + config.draft_tokens
        )
        self._parallel = copy.copy(parallel)
        if threshold := config.options.get("dbo_token_threshold"):
            self._parallel.enable_dbo = True  # Start-up would ask for a GPU's all-to-all library.
            self._parallel.dbo_decode_token_threshold = threshold
            self._parallel.dbo_prefill_token_threshold = 2 * threshold

    def reach(self, rows: Sequence[Row], may_skip_drafts: bool) -> dict[str, Agreed]:
        """A rank with no rows runs one dummy decode."""
        sizes = [len(row.tokens) for row in rows] or [self._graphs.decode_tokens]
        decodes = all(row.start and len(row.tokens) - row.num_drafts == 1 for row in rows)
        uniform = sizes[0] if decodes and len(set(sizes)) == 1 else None
        _GROUP.set(self._group)
        batch, state = construct(
            dp_utils.dispatch_cg_and_sync_dp,
            cudagraph_manager=self._graphs,
            num_reqs=len(sizes),
            num_tokens=sum(sizes),
            uniform_token_count=uniform,
            dp_size=self._group.size(),
            dp_rank=self._group.member.rank,
            max_query_len=max(sizes) if decodes else None,
            parallel_config=self._parallel,
            allow_ubatching=self._parallel.enable_dbo,
            uniform_decode=uniform == self._graphs.decode_tokens,
            allow_skip_drafts=may_skip_drafts,
        )
        return _stated(batch, state)


def _stated(batch: Any, state: Any) -> dict[str, Agreed]:
    counts = getattr(state, "num_tokens_across_dp", state)  # Older releases return only these.
    microbatches = getattr(batch, "num_ubatches", 1)
    agreed: dict[str, Agreed] = {"graph_mode": batch.cg_mode.name, "microbatches": microbatches}
    if batch.cg_mode == CUDAGraphMode.NONE and microbatches == 1:
        agreed["tokens"] = counts
    else:
        agreed |= {"padded_tokens": batch.num_tokens, "tokens_after_padding": counts}
        if set(counts.tolist()) != {batch.num_tokens}:
            agreed["tokens"] = counts  # What the collectives expect must then be the true counts.
    agreed["uniform_tokens"] = getattr(state, "uniform_token_count", None)
    agreed["skip_drafts"] = getattr(state, "skip_drafts", False)
    return agreed
