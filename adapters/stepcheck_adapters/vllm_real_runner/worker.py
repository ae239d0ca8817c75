"""A worker in which vLLM's own model runner turns each plan into a batch.

The runner keeps each request's slot, tokens, positions, drafts and block table, and computes every
address. The suite answers where the model, the sampler and the drafter would.
"""

from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
from attrs import evolve
from vllm.utils import torch_utils
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.worker.gpu import block_table, buffer_utils, input_batch, model_runner, states

from stepcheck_adapters.vllm import VLLM
from stepcheck_adapters.vllm.worker import PLACEHOLDER, Forward, Worker
from stepcheck_spec.cache_records import CACHE_FEATURES
from stepcheck_spec.records import TOKEN_IDS, Config, Row, Sampled

_CPU = torch.device("cpu")
_ABSENT = (
    *("pooling_runner", "speculator", "pp_handler", "encoder_cache", "adaptive_verification"),
    *("pcp_manager", "fast_prefill"),
)
_IGNORED = (
    *("model_state", "draft_tokens_handler", "prompt_logprobs_worker", "lora_state", "sampler"),
    "kv_connector",
)
"""The parts that would serve the model and the sampler."""


class _HostBuffer:
    """Stands in for memory that both the host and the device address."""

    def __init__(self, size: Sequence[int], dtype: torch.dtype) -> None:
        self.cpu = torch.zeros(size, dtype=dtype)
        self.np = self.cpu.numpy()

    def uva(self, count: int | None = None) -> torch.Tensor:
        return self.cpu[:count]


torch_utils.PIN_MEMORY = False
buffer_utils.UvaBuffer = buffer_utils.NonUvaBuffer = _HostBuffer


def _runner_for(config: Config) -> Any:
    """Without its `__init__`, which would look for a GPU and load a model."""
    seats, budget, drafts = config.max_batch_requests, config.max_batch_tokens, config.draft_tokens
    runner = object.__new__(model_runner.GPUModelRunner)
    vars(runner).update(dict.fromkeys(_ABSENT), **{name: MagicMock() for name in _IGNORED})
    runner.model_state.num_new_sampled_tokens_per_step = 1
    runner.sampler.penalties_state.output_bin_counts = None
    runner.model_config = SimpleNamespace(rswa_window=None)
    runner.device, runner.use_pp, runner.is_last_pp_rank = _CPU, False, True
    runner.max_num_reqs, runner.decode_query_len = seats, 1 + drafts
    length, width = config.max_model_len + drafts + 1, -(-config.max_model_len // config.block_size)
    runner.req_states = states.RequestState(seats, length, budget, drafts, TOKEN_IDS.stop, _CPU)
    runner.input_buffers = input_batch.InputBuffers(seats, budget, _CPU)
    runner.block_tables = block_table.BlockTables([config.block_size], seats, budget, [width], _CPU)
    return runner


class _RealWorker(Worker):
    def __init__(self, config: Config, *arguments: Any) -> None:
        super().__init__(config, *arguments)
        self._runner = _runner_for(config)

    def execute(self, plan: SchedulerOutput) -> Forward:
        runner = self._runner
        runner.finish_requests(plan)
        runner.add_requests(plan)
        runner.update_requests(plan)
        runner.block_tables.apply_staged_writes()
        if not plan.total_num_scheduled_tokens:
            return Forward()
        requests, _ = runner.gather_batch_req_state(plan, dummy_run=False)
        unpadded = SimpleNamespace(num_tokens=0, num_reqs=None)
        batch = runner.prepare_inputs(plan, requests, unpadded, num_active_loras=0)
        return self._take(batch, self._run(list(self._rows(batch)), plan))

    def held(self) -> list[str]:
        return list(self._runner.req_states.req_id_to_index)

    def _rows(self, batch: Any) -> Iterator[Row]:
        (tables,), (slots,) = self._runner.prepare_attn(batch)
        widths = self._runner.block_tables.num_blocks.np[0, batch.idx_mapping_np]
        for index, request_id in enumerate(batch.req_ids):
            own = slice(*batch.query_start_loc_np[index : index + 2])
            yield Row(
                request_id,
                batch.positions[own.start],
                batch.input_ids[own],
                tables[index, : widths[index]],
                write_slots=slots[own],
                num_drafts=batch.cu_num_logits_np[index + 1] - batch.cu_num_logits_np[index] - 1,
            )

    def _take(self, batch: Any, results: Sequence[Sampled]) -> Forward:
        """As after sampling. The scheduler hears only how many drafts there are."""
        runner, drafts = self._runner, self.config.draft_tokens
        sampled = torch.full((len(results), drafts + 1), PLACEHOLDER)
        for line, result in zip(sampled, results, strict=True):
            line[: len(result.tokens)] = torch.tensor(result.tokens)
        counts, rejected = input_batch.get_num_sampled_and_rejected(
            torch.tensor([len(result.tokens) for result in results], dtype=torch.int32),
            *(batch.seq_lens, batch.cu_num_logits, batch.idx_mapping),
            runner.req_states.prefill_len.gpu,
        )
        runner.postprocess_sampled(
            batch.idx_mapping, sampled, counts, rejected, batch.query_start_loc
        )
        proposed = torch.tensor([result.drafts for result in results], dtype=torch.int64)
        runner.req_states.draft_tokens[batch.idx_mapping] = proposed
        tokens = [line[:count].tolist() for line, count in zip(sampled, counts, strict=True)]
        return Forward(
            dict(zip(batch.req_ids, tokens, strict=True)),
            {request_id: [PLACEHOLDER] * drafts for request_id in batch.req_ids},
        )


class VLLMRealRunner(VLLM):
    """`VLLM`, many times slower, with less of it stood in for."""

    worker_cls = _RealWorker
    # The mocks remember their calls, and the runner pads with drafts of its own choosing.
    profile = evolve(
        VLLM.profile,
        features=VLLM.profile.features - {"soak", "media", *CACHE_FEATURES},
        promises=VLLM.profile.promises
        - {"no-growth", "no-stale-drafts", "draft-kv", "window-release", "encode-once"},
    )
